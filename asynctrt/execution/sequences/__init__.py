"""Sequences: their places, the order of their steps, and the state that a batch carries."""

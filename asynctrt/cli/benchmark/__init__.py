"""The parts of `asynctrt bench`."""

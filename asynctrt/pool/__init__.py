"""The public face: opening and closing, `Pool`, `Request`, `map`, swaps and refits."""

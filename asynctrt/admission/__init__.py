"""What a caller sent: checking it, its state, and the table of open requests."""

"""What the pool needs of its process: an event loop, a clock, a timer and threads."""

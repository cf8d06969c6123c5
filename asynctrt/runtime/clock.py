"""The pool's one clock. Call it as `clock.now()`, so that a test can move it on."""

from time import perf_counter

now = perf_counter  # On Windows before Python 3.13, `monotonic` ticks only every 16 ms.

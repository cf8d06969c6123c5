"""A pool for threads: each call is carried to the pool's event loop, and its caller blocks."""

from asynctrt.blocking.client import BlockingPool, open_blocking

__all__ = ["BlockingPool", "open_blocking"]

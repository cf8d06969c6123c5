"""What a few tests must reach inside a pool."""

from asynctrt.pool.pool import router_of


def dispatcher_of(pool):
    """That of the engine that has the whole model."""
    return router_of(pool).summary.only.dispatcher

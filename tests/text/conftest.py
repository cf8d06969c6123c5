from tests.pool.conftest import no_blocking_calls, open_pool, target  # noqa: F401 - Fixtures.

import pytest

from asynctrt.cuda.device import get_device
from tests.simulation.install import simulate

GPU = pytest.param("gpu", marks=pytest.mark.gpu)


def place(kind):
    if kind == "simulated":
        with simulate():
            yield "cuda:0"
    else:
        yield "cpu" if kind == "cpu" else "cuda:0"


@pytest.fixture(params=["cpu", "simulated", GPU])
def device(request):
    """The name of the host, of a simulated GPU, or of a real one."""
    yield from place(request.param)


@pytest.fixture(params=["simulated", GPU])
def gpu(request):
    for _ in place(request.param):
        yield get_device(0)


@pytest.fixture
def anyio_backend():
    return "asyncio"

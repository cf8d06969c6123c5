"""How many bytes a request moves, and how fast this host and its bus move them."""

import statistics
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from asynctrt.cuda.device import Device
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.transfers import LockingStream

_BUS_BYTES = 16 << 20
_HOST_BYTES = 32 << 20
_HOST_PIECES = 128  # One large memcpy takes a faster path than requests do.
_ROUNDS = 5


@dataclass(frozen=True)
class Traffic:
    """The bytes of one request's tensors in a full batch, by name."""

    inputs: dict[str, float]
    outputs: dict[str, float]
    handed_over: float = 0
    """Of the outputs' bytes, those that the host does not copy."""

    @property
    def up(self) -> float:
        return sum(self.inputs.values())

    @property
    def down(self) -> float:
        return sum(self.outputs.values())


@dataclass(frozen=True)
class Bus:
    upload: float
    download: float
    """Bytes a second, each by itself, with pinned memory."""
    requests: float
    """A second, with both directions at once. Some GPUs overlap them fully, and some do not."""


def host_copy_speed() -> float:
    """Bytes a second, on one core."""
    sources, targets = np.ones((2, _HOST_PIECES, _HOST_BYTES // _HOST_PIECES), np.uint8)
    return _HOST_BYTES / _median_time(lambda: np.concatenate(sources, out=targets.reshape(-1)))


def measure_bus(gpu: Device, traffic: Traffic) -> Bus:
    with gpu, closing(LockingStream(gpu)) as up, closing(LockingStream(gpu)) as down:
        sent, fetched = (Buffer.pinned(gpu, _BUS_BYTES) for _ in range(2))
        target, source = (Buffer.on_device(gpu, _BUS_BYTES) for _ in range(2))
        sent.bytes()[...] = 0
        down.fill(source, 0)

        def seconds(up_bytes: float, down_bytes: float) -> float:
            def copy() -> None:
                up.copy(target, sent, int(up_bytes))
                down.copy(fetched, source, int(down_bytes))
                up.synchronize()
                down.synchronize()

            return _median_time(copy)

        requests = _BUS_BYTES / max(traffic.up, traffic.down, 1)
        return Bus(
            upload=_BUS_BYTES / seconds(_BUS_BYTES, 0),
            download=_BUS_BYTES / seconds(0, _BUS_BYTES),
            requests=requests / seconds(requests * traffic.up, requests * traffic.down),
        )


def _median_time(work: Callable[[], object]) -> float:
    times = []
    for _ in range(_ROUNDS):
        start = perf_counter()
        work()
        times.append(perf_counter() - start)
    return statistics.median(times)

"""Run TensorRT from async Python: batched, on many CUDA streams, with no server."""

from asynctrt import steps, vision
from asynctrt.blocking import BlockingPool, open_blocking
from asynctrt.builder import build
from asynctrt.errors import (
    AsyncTRTError,
    DeviceError,
    InputError,
    ModelError,
    OverloadedError,
    PoolClosedError,
    RequestCancelledError,
)
from asynctrt.memory.pinned_arrays import pinned, pinned_empty
from asynctrt.memory.streams import Stream, synchronize
from asynctrt.memory.tensor import Tensor
from asynctrt.opener import open_pool
from asynctrt.pool.health import Health
from asynctrt.pool.pool import Pool
from asynctrt.pool.request import Request
from asynctrt.pool.sequence import Sequence
from asynctrt.pool.statistics import Statistics, Timing
from asynctrt.session import InferenceSession
from asynctrt.spec import Buckets, Decision, InputSpec, MemoryPlan, Stage, State, TensorSpec

__all__ = [
    "AsyncTRTError",
    "BlockingPool",
    "Buckets",
    "Decision",
    "DeviceError",
    "Health",
    "InferenceSession",
    "InputError",
    "InputSpec",
    "MemoryPlan",
    "ModelError",
    "OverloadedError",
    "Pool",
    "PoolClosedError",
    "Request",
    "RequestCancelledError",
    "Sequence",
    "Stage",
    "State",
    "Statistics",
    "Stream",
    "Tensor",
    "TensorSpec",
    "Timing",
    "build",
    "open_blocking",
    "open_pool",
    "pinned",
    "pinned_empty",
    "steps",
    "synchronize",
    "vision",
]

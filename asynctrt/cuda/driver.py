"""The one place where a driver status becomes an error: the call, the cause, the remedy."""

import functools
import logging
from typing import Any

from asynctrt.cuda import fault
from asynctrt.errors import DeviceError, DeviceFullError

logger = logging.getLogger(__name__)

OR_THE_CPU = ", or pass device='cpu'"  # Callers cut it off where it is no remedy.
_RESTART = "CUDA cannot be used again in this process; restart it"
_UPDATE = "update the NVIDIA driver, or install the cuda-python and TensorRT built for it"
_CAPTURE = "another thread waited for the whole device while a graph was captured"
_REMEDIES = {
    "OUT_OF_MEMORY": "lower streams=, max_batch= or shapes=, or free memory held elsewhere",
    "NO_DEVICE": f"check nvidia-smi and CUDA_VISIBLE_DEVICES{OR_THE_CPU}",
    "INVALID_DEVICE": "check nvidia-smi and CUDA_VISIBLE_DEVICES",
    "DEVICE_UNAVAILABLE": "another process holds this GPU exclusively; use another one",
    "NOT_INITIALIZED": "CUDA does not survive fork(); open the pool after forking",
    "STUB_LIBRARY": "remove the CUDA toolkit's stubs folder from the library path",
    "SYSTEM_DRIVER_MISMATCH": "the driver was updated while loaded; reboot",
    "COMPAT_NOT_SUPPORTED_ON_DEVICE": _UPDATE,
    "CALL_REQUIRES_NEWER_DRIVER": _UPDATE,
    "UNSUPPORTED_PTX_VERSION": _UPDATE,
    "INVALID_IMAGE": _UPDATE,
    "STREAM_CAPTURE_INVALIDATED": _CAPTURE,
    "STREAM_CAPTURE_UNSUPPORTED": _CAPTURE,
    "ASSERT": _RESTART,
    "ECC_UNCORRECTABLE": _RESTART,
    "HARDWARE_STACK_ERROR": _RESTART,
    "ILLEGAL_ADDRESS": _RESTART,
    "ILLEGAL_INSTRUCTION": _RESTART,
    "INVALID_ADDRESS_SPACE": _RESTART,
    "INVALID_PC": _RESTART,
    "LAUNCH_FAILED": _RESTART,
    "LAUNCH_TIMEOUT": _RESTART,
    "MISALIGNED_ADDRESS": _RESTART,
}
_DEFAULT_REMEDY = "check the GPU with nvidia-smi, and restart the process if this persists"


@functools.cache
def api() -> Any:
    """cuda-python's driver module, imported at first use."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise DeviceError(f"cuda-python cannot be imported ({error}); install it") from error
    return driver


def check(name: str, status: Any) -> None:
    if status:
        remedy = _REMEDIES.get(status.name.removeprefix("CUDA_ERROR_"), _DEFAULT_REMEDY)
        if remedy is _RESTART:
            fault.seen.add(status.name)
        kind = DeviceFullError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else DeviceError
        raise kind(f"{name} failed with {status.name} ({int(status)}): {remedy}")


def call(name: str, *arguments: object) -> Any:
    """Call the driver, and return the value that the call produces, if it has one."""
    result = getattr(api(), name)(*arguments)
    if result[0]:
        check(name, result[0])
    return result[1] if len(result) > 1 else None


def release(name: str, *arguments: object) -> None:
    """Destroy a handle. A failure is only logged, so that the rest is still torn down."""
    try:
        call(name, *arguments)
    except DeviceError as error:
        logger.info("%s", str(error))


def initialise() -> None:
    try:
        call("cuInit", 0)
    except (RuntimeError, OSError) as error:  # cuda-python found no libcuda
        raise DeviceError(
            f"cuInit failed: no NVIDIA driver was found; install one{OR_THE_CPU}"
        ) from error

"""Picks the TensorRT package, starts it, and says how its flavours differ."""

import functools
import importlib
import logging
import os
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from asynctrt.backends.tensorrt.log import checked, has_logged, make_logger
from asynctrt.backends.tensorrt.plugins import Plugins
from asynctrt.cuda import fault
from asynctrt.cuda.device import Device
from asynctrt.cuda.inventory import driver_version
from asynctrt.errors import DeviceError, ModelError, RefusedError, pip_install

logger = logging.getLogger(__name__)

Serialized: TypeAlias = bytes | memoryview
"""A serialized engine. Copying a large one would hold the GIL."""

PACKAGES = ("tensorrt", "tensorrt_rtx", "tensorrt_lean")
PACKAGE_VARIABLE = "ASYNCTRT_TENSORRT"

_TF32_VARIABLE = "NVIDIA_TF32_OVERRIDE"
_OLDEST = {"tensorrt": (10, 1), "tensorrt_lean": (10, 1), "tensorrt_rtx": (1, 4)}
_TURING, _HOPPER = (7, 5), (9, 0)
# Each compute capability in TensorRT-RTX's support matrix, and the release that added it.
_RTX_SUPPORTS = {_TURING: (1, 0), (8, 6): (1, 0), (8, 9): (1, 0), (12, 0): (1, 0), (12, 1): (1, 5)}
# `trt.nptype` raises for bfloat16.
_DTYPES: dict[str, type[np.generic]] = {
    "FLOAT": np.float32,
    "HALF": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "FP8": ml_dtypes.float8_e4m3fn,
    "INT8": np.int8,
    "UINT8": np.uint8,
    "INT32": np.int32,
    "INT64": np.int64,
    "BOOL": np.bool_,
}


class Library:
    def __init__(self, package: str, module: Any) -> None:
        self.trt = module
        self.package = package
        self.is_rtx = package == "tensorrt_rtx"
        if not hasattr(module, "__version__"):  # Such as a folder of that name, beside the script.
            raise DeviceError(f"{module} is not TensorRT")
        self.version = tuple(int(part) for part in module.__version__.split(".")[:2])
        if self.version < _OLDEST[package]:
            oldest = ".".join(map(str, _OLDEST[package]))
            raise DeviceError(f"{self} is too old; install {oldest} or later")
        self.logger = make_logger(module)
        self._warned_of: set[tuple[int, int]] = set()
        self.plugins = Plugins(module, self.logger, self.create_runtime)

    def __str__(self) -> str:
        return f"{self.package} {self.trt.__version__}"

    @property
    def graphs_share_a_context(self) -> bool:
        """Standard TensorRT leaves a graph undefined once its context has changed shape."""
        return self.is_rtx

    @property
    def raises_safely(self) -> bool:
        """Before 10.13, a failure in `infer_shapes` or in selecting a profile crashes the process,
        because the binding raises its error without the GIL."""
        return self.is_rtx or self.version >= (10, 13)

    def stack(self, device: Device) -> tuple[object, ...]:
        """All that decides which kernels are chosen, apart from the model and the options."""
        override = [os.environ[_TF32_VARIABLE]] if _TF32_VARIABLE in os.environ else []
        return (str(self), device.name, device.capability, *override)

    def remedy_for_no_context(self) -> str:
        if self.is_rtx and os.environ.get(_TF32_VARIABLE) == "0":
            return f"unset {_TF32_VARIABLE}, as TensorRT-RTX may have no kernels without TF32"
        return "if memory is short, lower streams="

    def dtype(self, name: str, data_type: Any) -> np.dtype[Any]:
        if data_type.name not in _DTYPES:
            raise RefusedError(
                f"tensor {name!r} has the unsupported type {data_type.name}", (name,)
            )
        return np.dtype(_DTYPES[data_type.name])

    def require_builder(self) -> None:
        if self.package == "tensorrt_lean":
            raise DeviceError(
                f"{self} runs engines but cannot build ONNX; open an engine, or "
                f"{pip_install('tensorrt')}"
            )

    def create_builder(self) -> Any:
        return self._start("Builder")

    def create_runtime(self) -> Any:
        return self._start("Runtime")

    def _start(self, kind: str) -> Any:
        def create() -> Any:
            made = getattr(self.trt, kind)(self.logger)
            if not has_logged("CUDA initialization failure"):
                return made
            fault.kept.append(made)  # The object is hollow: any use crashes, and so does its end.
            return None

        try:
            return checked(DeviceError, "", create)
        except DeviceError as error:
            raise DeviceError(f"{self} cannot start CUDA; {self._remedy()}{error}") from None

    def _remedy(self) -> str:
        try:
            major, minor = driver_version()
        except DeviceError as error:
            return str(error)
        name = self.package.replace("_", "-")
        return (
            f"the driver supports CUDA {major}.{minor}, so update it, or uninstall every {name}* "
            f"package and `pip install {name}-cu{major}`"
        )

    def supports(self, capability: tuple[int, int]) -> bool:
        since = _RTX_SUPPORTS.get(capability)
        return not self.is_rtx or (since is not None and since <= self.version)

    def warn_if_unsupported(self, device: Device) -> None:
        if not self.supports(device.capability) and device.capability not in self._warned_of:
            self._warned_of.add(device.capability)
            logger.warning(
                "%s (compute capability %d.%d) is outside TensorRT-RTX's support matrix, and some "
                "models have been compiled wrongly for such a GPU; check yours with `asynctrt "
                "verify`, or install asynctrt[tensorrt]",
                device.name,
                *device.capability,
            )

    def starts_kernels_too_early(self, capability: tuple[int, int]) -> bool:
        """See early_starts.py. Earlier GPUs start no kernel early."""
        return capability >= _HOPPER and not self.supports(capability)

    @functools.cached_property
    def profiler(self) -> Any:
        """One that is never asked to report."""

        class Profiler(self.trt.IProfiler):  # type: ignore[name-defined, misc]
            def report_layer_time(self, layer_name: str, ms: float) -> None:
                return

        return Profiler()

    def aliased_input(self, engine: Any, output: str) -> str | None:
        """Earlier versions have no layer that writes over an input."""
        ask = getattr(engine, "get_aliased_input_tensor", None)
        return ask(output) if ask else None

    def warn_of_refitting(self) -> None:
        if not self.is_rtx and self.version == (11, 3):
            logger.warning(
                "%s can drop the bias of a matrix product from a refittable engine; install 11.4 "
                "or later, or check the engine with `asynctrt verify`",
                str(self),
            )

    def is_stripped(self, engine: Any) -> bool:
        """Such an engine loads and runs, but on weights that are not the model's."""
        if hasattr(self.trt, "EngineStat"):
            return bool(engine.get_engine_stat(self.trt.EngineStat.STRIPPED_WEIGHTS_SIZE) >= 0)
        # Earlier versions show it only in how they would save the engine again.
        config = engine.create_serialization_config()
        return config is not None and config.get_flag(self.trt.SerializationFlag.EXCLUDE_WEIGHTS)

    def network_flags(self) -> int:
        """Precision comes from the ONNX graph. TensorRT 10 must be told; the others assume it."""
        flag = getattr(self.trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        return 0 if flag is None else 1 << int(flag)

    def target(self, config: Any, capability: tuple[int, int] | None) -> None:
        """TensorRT-RTX builds a portable engine by default, which leaves Turing out."""
        if self.is_rtx and capability == _TURING:
            config.num_compute_capabilities = 1
            turing = self.trt.ComputeCapability.SM75
            checked(ModelError, "cannot build for Turing", config.set_compute_capability, turing, 0)

    def context_settings(self, engine: Any) -> tuple[Any, Any, Any]:
        """What `create_execution_context` takes for plain launches, and for graphs.

        The third value must outlive the contexts. Activation memory is always ours, so that a
        slot's contexts can share it, and because TensorRT-RTX cannot be captured otherwise.
        """
        user_managed = self.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if not self.is_rtx:
            return user_managed, user_managed, None

        # EAGER compiles a graph's final kernels before the capture. Plain launches meet many
        # shapes, so they use generic kernels. LAZY would swap kernels under either.
        plain, cache = self._runtime_config(engine, "NONE", None)
        return plain, self._runtime_config(engine, "EAGER", cache)[0], cache

    def _runtime_config(self, engine: Any, strategy: str, cache: Any) -> tuple[Any, Any]:
        problem = "cannot configure TensorRT-RTX's runtime"
        config = checked(DeviceError, problem, engine.create_runtime_config)
        if cache is None:
            cache = checked(DeviceError, problem, config.create_runtime_cache)
        strategies = self.trt.DynamicShapesKernelSpecializationStrategy
        config.dynamic_shapes_kernel_specialization_strategy = getattr(strategies, strategy)
        user_managed = self.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        config.set_execution_context_allocation_strategy(user_managed)
        checked(DeviceError, problem, config.set_runtime_cache, cache)
        return config, cache

    def can_capture(self, context: Any, stream: int) -> bool:
        """Standard TensorRT cannot say beforehand; there the capture itself fails."""
        return not self.is_rtx or bool(context.is_stream_capturable(stream))


@functools.cache
def load_library() -> Library:
    """The first usable package, or the one that the environment names."""
    chosen = os.environ.get(PACKAGE_VARIABLE)
    if chosen and chosen not in PACKAGES:
        raise DeviceError(f"{PACKAGE_VARIABLE} is {chosen!r}; it must be one of {PACKAGES}")
    problems = []
    for package in [chosen] if chosen else PACKAGES:
        try:
            return Library(package, importlib.import_module(package))
        except (ImportError, OSError, DeviceError) as error:
            problems.append(str(error))
    raise DeviceError(
        f"no usable TensorRT ({'; '.join(problems)}); {pip_install('tensorrt')}, "
        f"or for an RTX card {pip_install('rtx')}"
    )

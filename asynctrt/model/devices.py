"""Putting a plan on a device: choosing the backend, and reading, finding or building its engine."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext

from asynctrt.backends import cuda_provider
from asynctrt.backends.cpu import CpuBackend
from asynctrt.backends.protocol import Backend
from asynctrt.backends.tensorrt.backend import TensorRTBackend
from asynctrt.backends.tensorrt.build import build_engine
from asynctrt.backends.tensorrt.engine import Engine
from asynctrt.backends.tensorrt.library import Library, Serialized, load_library
from asynctrt.cache import entry_name
from asynctrt.checking.gate import Gate
from asynctrt.cuda.device import Device, get_device
from asynctrt.cuda.driver import OR_THE_CPU, initialise
from asynctrt.cuda.inventory import check_bindings
from asynctrt.errors import DeviceError, ModelError, ModelTooLargeError
from asynctrt.graph.source import Source
from asynctrt.graph.weights import not_refittable
from asynctrt.planning.memory import check_early
from asynctrt.planning.plan import Plan
from asynctrt.runtime.failures import clear_frames

logger = logging.getLogger(__name__)


def load_backend(plan: Plan, device: str) -> Backend:
    """Load the model, allocate the slots and warm them up. Blocks."""
    if device == "cpu":
        return (cuda_provider.CudaProviderBackend if cuda_provider.suits(plan) else CpuBackend)(
            plan
        )
    library, gpu = _gpu_for(plan.source, device)
    library.warn_if_unsupported(gpu)
    library.plugins.load(plan.options.plugins)
    with gpu, ExitStack() as stack:
        engine = Engine(library, gpu)
        stack.callback(engine.close)
        plan = _load_engine(engine, plan)
        gate = Gate(engine, plan) if plan.is_checked else None
        backend = TensorRTBackend(engine, plan)
        stack.pop_all()
    try:
        if gate is not None:
            gate.open(backend)
    except BaseException as error:
        clear_frames(error)
        backend.close()
        raise
    return backend


def gpus_for(source: Source, devices: Sequence[str]) -> list[Device]:
    """None, if the model is to run on the CPU."""
    if devices[0] == "auto":
        devices = [settled("auto", warns=True) if source.is_onnx else "cuda"]
    return [_gpu_for(source, device)[1] for device in devices if device != "cpu"]


def _gpu_for(source: Source, device: str) -> tuple[Library, Device]:
    try:
        return find_gpu(device, builds=source.is_onnx)
    except DeviceError as error:
        if source.is_onnx:
            raise
        raise DeviceError(str(error).removesuffix(OR_THE_CPU)) from error.__cause__


def settled(device: str, *, warns: bool = False) -> str:
    """Where ONNX would run. Raises DeviceError for a GPU that is asked for in vain."""
    try:
        return device if device == "cpu" else str(find_gpu(device, builds=True)[1])
    except DeviceError as error:
        if device != "auto":
            raise
        if warns:
            reason = str(error).removesuffix(OR_THE_CPU)
            logger.warning("running on the CPU, because the GPU cannot be used: %s", reason)
        return "cpu"


def find_gpu(device: str, *, builds: bool) -> tuple[Library, Device]:
    initialise()
    check_bindings()
    library = load_library()
    if builds:
        library.require_builder()
    # Last, because a context holds GPU memory for good, even if the CPU is then used.
    return library, get_device(ordinal_of(device))


def ordinal_of(device: str) -> int:
    return int(device.partition(":")[2] or 0)


def _load_engine(engine: Engine, plan: Plan) -> Plan:
    """Returns the plan with what the engine says of itself."""
    source, options, stack = plan.source, plan.options, engine.library.stack(engine.device)
    if source.is_onnx:
        data, plan = _load_built(engine, plan), plan.as_declared(engine.inputs)
    else:
        data = _load(engine, plan, source.data, str(source))
        if engine.is_stripped():
            raise ModelError(
                f"{source} is a weight-stripped engine; open the ONNX model that it was "
                "built from, or rebuild it without --stripWeights"
            )
        if options.refittable and not engine.is_refittable:
            raise not_refittable()
        plan = plan.of_engine(engine.name, engine.inputs, engine.outputs)
    if options.cache and (engine.library.is_rtx or plan.is_checked):
        # The options decide what is captured, and a kernel compiled for one row can fail on more.
        key = (
            stack,
            hashlib.sha256(data).hexdigest(),
            options.having("plan"),
            plan.compiles_largest_first,
        )
        engine.keep_kernels_in(options.cache, entry_name("runtime", *key))
    return plan


def _load_built(engine: Engine, plan: Plan) -> Serialized:
    cache, tried = plan.options.cache, set[bytes]()

    def from_cache() -> Serialized | None:
        if cache and (entry := cache.read(name)) and entry[1] not in tried:
            try:
                return _load(engine, plan, entry[1], "a cached engine")
            except ModelTooLargeError:
                raise
            except ModelError as error:
                logger.warning("rebuilding, because %s", str(error))
                tried.add(entry[1])
        return None

    name = entry_name("engine", engine.library.stack(engine.device), plan.digest) if cache else ""
    if found := from_cache():
        return found
    with cache.locked(name, plan.options.progress) if cache else nullcontext():
        if found := from_cache():
            return found
        built = build_engine(engine.library, plan, engine.device)
        if cache:
            cache.write(name, {}, built)
    return _load(engine, plan, built, f"the engine built from {plan.source}")


def _load(engine: Engine, plan: Plan, data: Serialized, label: str) -> Serialized:
    check_early(plan.options, len(data), plan.profiles if plan.inputs else None)
    plan.options.progress.begin("Loading the engine")
    engine.load(data, label, allow_code=plan.options.allow_engine_code)
    return data

"""Building an engine from a plan."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from asynctrt.backends.tensorrt.library import Library, Serialized
from asynctrt.backends.tensorrt.log import checked
from asynctrt.backends.tensorrt.refusals import explain_build, explain_parse
from asynctrt.cache import Cache, entry_name
from asynctrt.cuda.device import Device
from asynctrt.errors import DeviceError, ModelError, OutOfMemory, RefusedError
from asynctrt.findings import Edits, Findings
from asynctrt.graph.onnx_file import needing_float64
from asynctrt.graph.rewriter import Rewriter
from asynctrt.graph.source import Source
from asynctrt.planning.engine_name import as_engine_name
from asynctrt.planning.memory import check_early
from asynctrt.planning.plan import Plan
from asynctrt.runtime.progress import Progress
from asynctrt.spec import FREE, DeclaredTensor, InputSpec


def build_engine(library: Library, plan: Plan, device: Device | None) -> Serialized:
    """The device must be current. Only TensorRT-RTX can do without one."""
    source, options = plan.source, plan.options
    if options.precision:
        options.progress.begin("Converting to fp16")
    with _rewritten(source, plan.rewriter(for_gpu=True)) as (data, path):
        built = _build(library, plan, data, path, device)
    source.check_unchanged()
    return built


def check_parses(library: Library, source: Source, scatters: Mapping[str, int]) -> None:
    """Raises RefusedError. This needs no ranges."""
    findings = Findings(edits=Edits(lowers=True, scatters=scatters), troubles_tensorrt=True)
    with _rewritten(source, Rewriter(findings, None, for_gpu=True)) as (data, path):
        _parsed(library, source, data, path)


@contextmanager
def _rewritten(source: Source, rewriter: Rewriter) -> Iterator[tuple[bytes, Path | None]]:
    """The path lets the parser find weights that are stored beside the model."""
    data, has_files = rewriter.rewritten(source), source.weight_files and not rewriter.reads_weights
    with source.private_copy(data) if has_files else nullcontext() as path:
        yield data, path


def _build(
    library: Library, plan: Plan, data: bytes, path: Path | None, device: Device | None
) -> Serialized:
    source, options = plan.source, plan.options
    trt, progress = library.trt, options.progress
    progress.begin("Building the engine")
    builder, network, _parser = _parsed(library, source, data, path)
    config = checked(
        DeviceError, f"{library} cannot start its builder", builder.create_builder_config
    )

    tensors = [network.get_input(index) for index in range(network.num_inputs)]
    if renamed := {t.name for t in tensors} - {v.name for v in source.outline.graph.input}:
        raise RefusedError(f"{library} gives an input of {source} the name {min(renamed)!r}")
    plan = plan.as_declared([_describe(library, tensor) for tensor in tensors])
    halved = bool(options.precision)
    network.name = as_engine_name(replace(plan.findings, metadata=plan.metadata, halved=halved))
    check_early(options, None, plan.profiles)
    if plan.profiles.valued or any(FREE in spec.shape for spec in plan.inputs):
        for specs in plan.built_profiles:
            _add_profile(builder, config, specs)
    if options.refittable:
        library.warn_of_refitting()
        config.set_flag(trt.BuilderFlag.REFIT)
    if options.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace)
    library.target(config, device.capability if device else None)
    config.progress_monitor = monitor = _make_monitor(trt, progress)  # noqa: F841 - Kept alive.
    timings = _Timings(library, device, options.cache, config)

    try:
        problem = f"{library} cannot build {source}"
        built = checked(ModelError, problem, builder.build_serialized_network, network, config)
    except ModelError as error:
        explained, names = explain_build(source, str(error))
        if isinstance(error, OutOfMemory):
            raise type(error)(explained) from None
        raise RefusedError(explained, names) from None
    finally:
        progress.check()
    timings.save()
    return memoryview(built)


def _parsed(
    library: Library, source: Source, data: bytes, path: Path | None
) -> tuple[Any, Any, Any]:
    """A builder, its network, and the parser, which owns the weights until the build ends."""
    builder, problem = library.create_builder(), f"{library} cannot start its builder"
    network = checked(DeviceError, problem, builder.create_network, library.network_flags())
    parser = checked(DeviceError, problem, library.trt.OnnxParser, network, library.logger)
    beside = () if path is None else (str(path),)
    try:
        checked(ModelError, f"cannot parse {source} as ONNX", parser.parse, data, *beside)
    except ModelError as error:
        found = [parser.get_error(index) for index in range(parser.num_errors)]
        raise RefusedError(*explain_parse(source, found, str(error))) from None
    if wide := needing_float64(source.outline):  # The parser takes them for float32.
        raise RefusedError(
            f"tensor {wide[0]!r} of {source} is float64, which TensorRT lacks; export it as float32"
        )
    return builder, network, parser


def _describe(library: Library, tensor: Any) -> DeclaredTensor:
    dtype, is_shape = library.dtype(tensor.name, tensor.dtype), bool(tensor.is_shape_tensor)
    return DeclaredTensor(tensor.name, dtype, tuple(tensor.shape), is_shape_tensor=is_shape)


def _add_profile(builder: Any, config: Any, specs: Sequence[InputSpec]) -> None:
    profile = checked(DeviceError, "cannot make a profile", builder.create_optimization_profile)
    for spec in specs:
        try:
            if spec.min_values is not None:
                profile.set_shape_input(
                    spec.name, spec.min_values, spec.opt_values, spec.max_values
                )
            elif FREE in spec.shape:
                profile.set_shape(spec.name, spec.min_shape, spec.opt_shape, spec.max_shape)
        except (RuntimeError, ValueError) as error:
            raise ModelError(f"input {spec.name!r}: its range is refused: {error}") from None
    problem = "the shape ranges do not form a valid profile"
    checked(ModelError, problem, lambda: config.add_optimization_profile(profile) >= 0)


def _make_monitor(trt: Any, progress: Progress) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.phases: dict[str, tuple[int, int]] = {}  # Outermost first: steps done, and all.

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            self.phases[phase_name] = (0, max(num_steps, 1))

        def step_complete(self, phase_name: str, step: int) -> bool:
            self.phases[phase_name] = (step + 1, self.phases.get(phase_name, (0, 1))[1])
            fraction = 0.0
            for done, steps in reversed(list(self.phases.values())):
                fraction = (done + fraction) / steps
            progress.report(phase_name, fraction)
            return not progress.stop.is_set()

        def phase_finish(self, phase_name: str) -> None:
            self.phases.pop(phase_name, None)

    return Monitor()


class _Timings:
    """Standard TensorRT's measurements of kernels, which all builds for one GPU share."""

    def __init__(
        self, library: Library, device: Device | None, cache: Cache | None, config: Any
    ) -> None:
        self._timings = None
        if cache is None or device is None or library.is_rtx:
            return
        self._cache = cache
        self._name = entry_name("timing", *library.stack(device))
        _, saved = self._cache.read(self._name) or ({}, b"")
        for content in dict.fromkeys([saved, b""]):  # What TensorRT refuses is started afresh.
            timings = config.create_timing_cache(content)
            if timings is not None and config.set_timing_cache(timings, False):
                self._timings = timings
                break

    def save(self) -> None:
        if self._timings is not None:
            self._cache.write(self._name, {}, bytes(self._timings.serialize()))

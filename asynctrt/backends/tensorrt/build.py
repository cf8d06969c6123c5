"""Building an engine from ONNX."""

import dataclasses
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from asynctrt.backends.options import Options
from asynctrt.backends.tensorrt.library import Library, Plan
from asynctrt.backends.tensorrt.log import checked
from asynctrt.backends.tensorrt.refusals import explain_build, explain_parse
from asynctrt.cache import Cache, entry_name
from asynctrt.cuda.device import Device
from asynctrt.errors import DeviceError, ModelError
from asynctrt.findings import Findings
from asynctrt.graph import onnx_file
from asynctrt.graph.source import Source
from asynctrt.graph.weight_files import private_copy
from asynctrt.planning.axes import assumed
from asynctrt.planning.engine_name import as_engine_name
from asynctrt.planning.memory import check_early
from asynctrt.planning.profiles import Profile, Profiles
from asynctrt.planning.ranges import DeclaredInput, resolve_profiles
from asynctrt.planning.tuning import with_one_row_profile
from asynctrt.runtime.progress import Progress
from asynctrt.spec import FREE


def build_engine(
    library: Library, source: Source, data: bytes, options: Options, device: Device | None
) -> tuple[Plan, Profiles]:
    """Return the plan for `data`, which is the source's content, and the ranges that it takes.

    The device must be current. Only TensorRT-RTX can do without one.
    """
    data = _prepared(source, data, options)
    # The conversion to fp16 has brought the weights in.
    with nullcontext() if options.precision else private_copy(source, data) as path:
        return _build(library, source, data, path, options, device)


def _build(
    library: Library,
    source: Source,
    data: bytes,
    path: Path | None,
    options: Options,
    device: Device | None,
) -> tuple[Plan, Profiles]:
    trt, progress = library.trt, options.progress
    progress.begin("Building the engine")
    builder, problem = library.create_builder(), f"{library} cannot start its builder"
    network = checked(DeviceError, problem, builder.create_network, library.network_flags())
    config = checked(DeviceError, problem, builder.create_builder_config)
    # The parser owns the weights until the build ends.
    parser = checked(DeviceError, problem, trt.OnnxParser, network, library.logger)
    _parse(parser, source, data, path)

    tensors = [network.get_input(index) for index in range(network.num_inputs)]
    declared = [_describe(library, tensor) for tensor in tensors]
    profiles = with_one_row_profile(resolve_profiles(declared, assumed(declared, (), options)))
    if options.findings is not None:
        metadata = onnx_file.metadata(onnx_file.outline(source, data)) | {
            **options.findings.metadata
        }
        network.name = as_engine_name(
            dataclasses.replace(options.findings, metadata=metadata, halved=bool(options.precision))
        )
    check_early(options, None, profiles)
    if profiles.valued or any(FREE in spec.shape for spec in profiles.inputs):
        for profile in profiles:
            _add_profile(builder, config, profile)
    if options.refittable:
        library.warn_of_refitting()
        config.set_flag(trt.BuilderFlag.REFIT)
    if options.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace)
    library.target(config, device.capability if device else None)
    config.progress_monitor = monitor = _make_monitor(trt, progress)  # noqa: F841 - Kept alive.
    timings = _Timings(library, device, options, config)

    try:
        problem = f"{library} cannot build {source}"
        plan = checked(ModelError, problem, builder.build_serialized_network, network, config)
    except ModelError as error:
        raise ModelError(explain_build(source, data, str(error))) from None
    finally:
        progress.check()
    timings.save()
    return memoryview(plan), profiles


def rewriter_for(options: Options) -> onnx_file.Rewriter:
    return onnx_file.Rewriter((options.findings or Findings()).edits, options.precision)


def _prepared(source: Source, data: bytes, options: Options) -> bytes:
    rewriter = rewriter_for(options)
    if options.precision == "fp16":
        options.progress.begin("Converting to fp16")
        return rewriter.rewrite(onnx_file.with_weights(source, data))
    try:
        outline = onnx_file.outline(source, data)
    except DeviceError:  # There is no `onnx` package, and most models need no mending.
        return data
    if not (rewriter.is_needed or onnx_file.has_unknown_axes(outline)):
        return data
    return rewriter.rewrite(onnx_file.parse(source, data))


def _parse(parser: Any, source: Source, data: bytes, path: Path | None) -> None:
    """The path lets the parser find weights that are stored beside the model."""
    beside = () if path is None else (str(path),)
    try:
        checked(ModelError, f"cannot parse {source} as ONNX", parser.parse, data, *beside)
    except ModelError as error:
        found = [parser.get_error(index) for index in range(parser.num_errors)]
        raise ModelError(explain_parse(source, data, found, str(error))) from None


def _describe(library: Library, tensor: Any) -> DeclaredInput:
    shape = tuple(tensor.shape)
    names = tuple(
        (tensor.get_dimension_name(axis) or "") if length == FREE else ""
        for axis, length in enumerate(shape)
    )
    dtype = library.dtype(tensor.name, tensor.dtype)
    return DeclaredInput(tensor.name, dtype, shape, names, (), bool(tensor.is_shape_tensor))


def _add_profile(builder: Any, config: Any, wanted: Profile) -> None:
    profile = checked(DeviceError, "cannot make a profile", builder.create_optimization_profile)
    for spec in wanted.inputs:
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
        self, library: Library, device: Device | None, options: Options, config: Any
    ) -> None:
        self._timings = None
        if options.cache is None or device is None or library.is_rtx:
            return
        self._cache = Cache(options.cache, options.cache_limit)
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

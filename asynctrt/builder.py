"""`asynctrt.build`: from ONNX to an engine file."""

import functools
import os
import traceback
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from asynctrt.backends.tensorrt.build import build_engine
from asynctrt.backends.tensorrt.library import load_library
from asynctrt.cache import write_atomically
from asynctrt.checking.examiner import Examiner
from asynctrt.cuda.captures import disturbing
from asynctrt.cuda.device import get_device
from asynctrt.errors import DeviceError, InputError, ModelError
from asynctrt.graph.models import Model, read
from asynctrt.graph.source import Source
from asynctrt.model.devices import ordinal_of
from asynctrt.options import DECLARATIONS, Options, checks
from asynctrt.planning.candidates import first_that_works, plans
from asynctrt.planning.plan import Plan
from asynctrt.spec import State

_MOST_SKETCHES = 12


def build(
    model: Model,
    output: str | os.PathLike[str] | None = None,
    *,
    device: str = "auto",
    example: object = None,
    max_batch: int | None = None,
    shapes: checks.ShapesOption | None = None,
    profiles: checks.ProfilesOption | None = None,
    axes: checks.AxesOption | None = None,
    batch_axes: checks.BatchAxesOption | None = None,
    buckets: checks.BucketsOption = None,
    before: checks.StepsOption | None = None,
    after: checks.StepsOption | None = None,
    state: State | None = None,
    precision: str | None = None,
    refittable: bool = False,
    workspace: int | str | None = None,
    plugins: checks.PluginsOption = (),
    check: bool = True,
    cache: checks.CacheOption = True,
    progress: bool = True,
) -> bytes:
    """Build an ONNX model into an engine, return it, and write it to `output` if that is given.

    It blocks, and Ctrl-C stops it. The other arguments are those of `open_pool`. Standard TensorRT
    builds for the GPU that `device` names. TensorRT-RTX needs one only for a refittable engine.
    """
    options = Options.of(
        **{name: value for name, value in locals().items() if name in DECLARATIONS}
    )
    if options.device == ("cpu",) or len(options.device) > 1:
        raise InputError("an engine runs on a GPU, so device must be 'auto' or name one")
    source = read(model, options.exporting)
    if not source.is_onnx:
        raise ModelError(f"{source} is an engine already; build takes ONNX")
    target = None if output is None else _check_output(output, source)
    engine = options.progress.run(functools.partial(_build, source, options))
    if target is not None:
        try:
            write_atomically(target, engine)
        except OSError as error:
            raise InputError(f"cannot write {str(target)!r}: {error.strerror}") from error
    return engine


def _build(source: Source, options: Options) -> bytes:
    library = load_library()
    library.require_builder()
    try:
        device = get_device(ordinal_of(options.device[0]))
    except DeviceError:
        if options.device != ("auto",) or not library.is_rtx:
            raise
        if options.refittable:
            raise DeviceError(f"{library} needs a GPU to build a refittable engine") from None
        device = None

    def attempt(plan: Plan) -> bytes:
        try:
            return bytes(build_engine(library, _with_sketches(plan), device))
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # The frames hold the builder.
            raise

    with device or nullcontext(), disturbing():
        library.plugins.load(options.plugins)
        return first_that_works(plans(source, options), attempt)


def _with_sketches(plan: Plan) -> Plan:
    """Another tool may give a refittable engine other weights, which a sketch would then refuse."""
    if not plan.options.check or plan.options.refittable:
        return plan
    plan.options.progress.begin("Running ONNX Runtime")
    launches = [
        shapes
        for profile in plan.profiles
        for lengths in [(), *plan.profiles.buckets()]
        if profile.fits(shapes := profile.tuned(max(profile.row_limits[0], 1), lengths))
    ]
    examiner = Examiner(plan)
    try:
        sketches = tuple(examiner.sketches(launches[:_MOST_SKETCHES]))
    finally:
        examiner.rest()
    return replace(plan, findings=replace(plan.findings, sketches=sketches))


def _check_output(output: object, source: Source) -> Path:
    """Before the build, which may take minutes."""
    if not isinstance(output, str | os.PathLike):
        raise InputError(f"output must be a path, not {type(output).__name__}")
    path = Path(output).resolve()
    problem = None
    if not path.parent.is_dir():
        problem = "its folder does not exist"
    elif path.exists() and not path.is_file():
        problem = "it is not a regular file"
    elif path.exists() and source.path and path.samefile(source.path):
        problem = "it is the model itself"
    elif not os.access(path.parent, os.W_OK):
        problem = "its folder is read-only"
    if problem:
        raise InputError(f"cannot write {os.fspath(output)!r}: {problem}")
    return path

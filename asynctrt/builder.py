"""`asynctrt.build`: from ONNX to an engine file."""

import os
import traceback
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from asynctrt.backends.options import Options
from asynctrt.backends.tensorrt.build import build_engine
from asynctrt.backends.tensorrt.library import load_library
from asynctrt.cache import write_atomically
from asynctrt.cuda.captures import disturbing
from asynctrt.cuda.device import get_device
from asynctrt.errors import DeviceError, InputError, ModelError
from asynctrt.graph.source import Model, Source, identify
from asynctrt.graph.weight_files import check_unchanged, held
from asynctrt.planning.engine_name import as_changed_or_not
from asynctrt.planning.links import check_links
from asynctrt.planning.tuning import DEFAULT_MAX_BATCH
from asynctrt.pool.options import (
    AxesOption,
    BatchAxesOption,
    BucketsOption,
    CacheOption,
    PluginsOption,
    ProfilesOption,
    ShapesOption,
    StepsOption,
    check_flag,
    check_options,
)
from asynctrt.spec import State


def build(
    model: Model,
    output: str | os.PathLike[str] | None = None,
    *,
    device: str = "auto",
    max_batch: int | None = None,
    shapes: ShapesOption | None = None,
    profiles: ProfilesOption | None = None,
    axes: AxesOption | None = None,
    batch_axes: BatchAxesOption | None = None,
    buckets: BucketsOption = None,
    before: StepsOption | None = None,
    after: StepsOption | None = None,
    state: State | None = None,
    precision: str | None = None,
    refittable: bool = False,
    workspace: int | str | None = None,
    plugins: PluginsOption = (),
    cache: CacheOption = True,
    progress: bool = True,
) -> bytes:
    """Build an ONNX model into an engine, return it, and write it to `output` if that is given.

    It blocks, and Ctrl-C stops it. The other arguments are those of `open_pool`. Standard TensorRT
    builds for the GPU that `device` names. TensorRT-RTX needs one only for a refittable engine.
    """
    options = check_options(
        device=device,
        max_batch=max_batch,
        shapes=shapes,
        profiles=profiles,
        axes=axes,
        batch_axes=batch_axes,
        buckets=buckets,
        before=before,
        after=after,
        state=state,
        precision=precision,
        refittable=refittable,
        workspace=workspace,
        plugins=plugins,
        cache=cache,
    )
    if options.device == "cpu":
        raise InputError("an engine runs on a GPU, so device must be 'auto' or name one")
    source = identify(model)
    if not source.is_onnx:
        raise ModelError(f"{source} is an engine already; build takes ONNX")
    target = None if output is None else _check_output(output, source)
    shown = check_flag("progress", progress)
    plan = options.progress.run(lambda: _build(source, options), shown=shown)
    if target is not None:
        try:
            write_atomically(target, plan)
        except OSError as error:
            raise InputError(f"cannot write {str(target)!r}: {error.strerror}") from error
    return plan


def _build(source: Source, options: Options) -> bytes:
    library = load_library()
    library.require_builder()
    try:
        device = get_device(options.ordinal)
    except DeviceError:
        if options.device != "auto" or not library.is_rtx:
            raise
        if options.refittable:
            raise DeviceError(f"{library} needs a GPU to build a refittable engine") from None
        device = None

    def plan(source: Source, options: Options) -> bytes:
        check_links(source, options)
        try:
            return bytes(build_engine(library, source, source.read(), options, device)[0])
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They hold the builder.
            raise

    with device or nullcontext(), disturbing():
        library.plugins.load(options.plugins)
        # Whoever opens the engine may send that many rows with batching off.
        options = replace(options, fewest_rows=DEFAULT_MAX_BATCH)
        built = as_changed_or_not(source := held(source), options, plan)
    check_unchanged(source)
    return built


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
    elif path.exists() and isinstance(source.content, Path) and path.samefile(source.content):
        problem = "it is the model itself"
    elif not os.access(path.parent, os.W_OK):
        problem = "its folder is read-only"
    if problem:
        raise InputError(f"cannot write {os.fspath(output)!r}: {problem}")
    return path

"""Choosing the backend for a model and a `device=`. Runtimes are imported only from here on."""

import logging

from asynctrt.backends.cpu import CpuBackend
from asynctrt.backends.options import Options
from asynctrt.backends.protocol import Backend
from asynctrt.backends.tensorrt.backend import TensorRTBackend
from asynctrt.backends.tensorrt.library import Library, load_library
from asynctrt.cuda.device import Device, get_device
from asynctrt.cuda.driver import OR_THE_CPU, initialise
from asynctrt.cuda.inventory import check_bindings
from asynctrt.errors import DeviceError, ModelError
from asynctrt.graph.source import Model, Source, identify
from asynctrt.graph.steps import with_steps
from asynctrt.graph.weight_files import check_unchanged, held
from asynctrt.planning.engine_name import studied
from asynctrt.planning.links import check_links

logger = logging.getLogger(__name__)


def load_backend(model: Model | Source, options: Options) -> Backend:
    """Load the model, allocate the slots and warm them up. Blocks."""
    source = with_steps(held(identify(model)), options)
    backend = _load(source, options)
    try:
        check_unchanged(source)
    except ModelError:
        backend.close()
        raise
    return backend


def _load(source: Source, options: Options) -> Backend:
    options = studied(source, options)
    check_links(source, options)
    for plugin in options.plugins:
        if not plugin.is_file():
            raise ModelError(f"the plugin library {str(plugin)!r} is missing")
    if options.device == "cpu":
        return CpuBackend(source, options)
    try:
        library, device = find_gpu(options, builds=source.is_onnx)
    except DeviceError as error:
        if not source.is_onnx:
            raise DeviceError(_reason(error)) from error.__cause__
        if options.device != "auto":
            raise
        warn_of_fallback(error)
        return CpuBackend(source, options)
    return TensorRTBackend(library, device, source, options)


def find_gpu(options: Options, *, builds: bool) -> tuple[Library, Device]:
    initialise()
    check_bindings()
    library = load_library()
    if builds:
        library.require_builder()
    # Last, because a context holds GPU memory for good, even if the CPU is then used.
    return library, get_device(options.ordinal)


def warn_of_fallback(error: DeviceError) -> None:
    logger.warning("running on the CPU, because the GPU cannot be used: %s", _reason(error))


def _reason(error: DeviceError) -> str:
    return str(error).removesuffix(OR_THE_CPU)

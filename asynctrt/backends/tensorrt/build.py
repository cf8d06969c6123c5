"""Building an engine from ONNX."""

from typing import Any

from asynctrt.backends.planning import check_early
from asynctrt.backends.protocol import Options
from asynctrt.backends.ranges import DeclaredInput, resolve_inputs
from asynctrt.backends.source import Source
from asynctrt.backends.tensorrt.library import Library
from asynctrt.backends.tensorrt.log import checked
from asynctrt.errors import DeviceError, ModelError
from asynctrt.spec import FREE, InputSpec


def build_engine(
    library: Library, source: Source, options: Options, capability: tuple[int, int]
) -> tuple[Any, list[InputSpec]]:
    """Return the serialized engine, and the inputs that it was built for."""
    trt = library.trt
    problem = f"{library} cannot start its builder"
    builder = checked(DeviceError, problem, trt.Builder, library.logger)
    network = checked(DeviceError, problem, builder.create_network, library.network_flags())
    config = checked(DeviceError, problem, builder.create_builder_config)
    parser = trt.OnnxParser(network, library.logger)  # It owns the weights until the build ends.
    _parse(parser, source)

    declared = [_describe(library, network.get_input(i)) for i in range(network.num_inputs)]
    inputs = resolve_inputs(declared, options)
    check_early(options, None, inputs)
    if dynamic := [spec for spec in inputs if FREE in spec.shape]:
        profile = checked(DeviceError, problem, builder.create_optimization_profile)
        for spec in dynamic:
            try:
                profile.set_shape(spec.name, spec.min_shape, spec.opt_shape, spec.max_shape)
            except (RuntimeError, ValueError) as error:
                raise ModelError(f"input {spec.name!r}: its range is refused: {error}") from None
        checked(
            ModelError,
            "the shape ranges do not form a valid profile",
            lambda: config.add_optimization_profile(profile) >= 0,
        )
    library.target(config, capability)
    problem = f"{library} cannot build {source}"
    return checked(ModelError, problem, builder.build_serialized_network, network, config), inputs


def _parse(parser: Any, source: Source) -> None:
    # The path lets the parser find weights that are stored beside the model.
    path = () if isinstance(source.content, bytes) else (str(source.content),)
    try:
        checked(ModelError, f"cannot parse {source} as ONNX", parser.parse, source.read(), *path)
    except ModelError as error:
        details = (f"\n  parser: {parser.get_error(i)}" for i in range(parser.num_errors))
        raise ModelError(f"{error}{''.join(details)}") from None


def _describe(library: Library, tensor: Any) -> DeclaredInput:
    if tensor.is_shape_tensor:
        raise ModelError(f"input {tensor.name!r} is a shape tensor, which is not supported")
    shape = tuple(tensor.shape)
    names = tuple(
        (tensor.get_dimension_name(axis) or "") if length == FREE else ""
        for axis, length in enumerate(shape)
    )
    return DeclaredInput(tensor.name, library.dtype(tensor.name, tensor.dtype), shape, names)

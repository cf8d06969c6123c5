"""Which shapes a slot is allocated for, and which get a graph."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress

from asynctrt.backends.ranges import row_limits, with_varying_rows
from asynctrt.backends.tensorrt.engine import Context, Engine
from asynctrt.cuda.device import Device
from asynctrt.errors import InputError, ModelError
from asynctrt.spec import InputSpec, Shapes, TensorSpec

MOST_GRAPHS = 8
_MOST_CORNERS = 256


def measure_outputs(
    context: Context, inputs: Sequence[InputSpec], outputs: Sequence[TensorSpec]
) -> tuple[list[int], Shapes]:
    """Ask TensorRT for each output's largest size in bytes; also return valid input shapes.

    An output need not be largest when every input is, so the corners of the range are tried.
    """
    sizes = [0] * len(outputs)
    valid: list[Shapes] = []
    refusals: list[InputError] = []
    for shapes in _corners(inputs):
        try:
            found = context.set_shapes(shapes)
        except InputError as error:
            refusals.append(error)
            continue
        valid.append(shapes)
        for index, (spec, shape) in enumerate(zip(outputs, found, strict=True)):
            sizes[index] = max(sizes[index], math.prod(shape) * spec.dtype.itemsize)
    if not valid:
        raise ModelError(f"no shape in the range was accepted; check shapes=: {refusals[0]}")
    return sizes, valid[0]


def measure_activations(
    context: Context, inputs: Sequence[InputSpec], captured: Sequence[Shapes]
) -> int:
    """The most activation memory that any corner of the range needs, or any captured shape."""
    largest = 0
    for shapes in (*_corners(inputs), *captured):
        with suppress(InputError):
            context.set_shapes(shapes)
            largest = max(largest, context.activations_needed())
    return largest


def measure_context(engine: Engine, device: Device) -> int:
    """What a context allocates by itself. Another must exist, to have paid the one-off costs.

    On TensorRT-RTX that can be a copy of the weights. Other processes disturb the measure, so
    it is capped there.
    """
    before = device.free_memory()
    with closing(engine.create_context(for_graphs=False)):
        return min(max(before - device.free_memory(), 0), engine.size)


def _corners(inputs: Sequence[InputSpec]) -> Iterator[Shapes]:
    yield tuple(spec.opt_shape for spec in inputs)
    yield tuple(spec.min_shape for spec in inputs)
    for_each_input = (
        itertools.product(*map(dict.fromkeys, zip(spec.max_shape, spec.min_shape, strict=True)))
        for spec in inputs
    )
    yield from itertools.islice(itertools.product(*for_each_input), _MOST_CORNERS)


def graph_shapes(context: Context, inputs: Sequence[InputSpec]) -> list[Shapes]:
    """The tuned shapes at a few batch sizes, less any that the engine refuses."""
    free = with_varying_rows(inputs)
    low, high = row_limits(free)
    accepted = []
    for rows in batch_sizes(max(low, 1), high):
        shapes = tuple((rows, *s.opt_shape[1:]) if s in free else s.opt_shape for s in inputs)
        with suppress(InputError):
            context.set_shapes(shapes)
            accepted.append(shapes)
    return accepted


def batch_sizes(low: int, high: int) -> list[int]:
    """Both ends and the powers of two between them, thinned evenly to MOST_GRAPHS."""
    powers = (1 << bit for bit in range(high.bit_length()))
    sizes = sorted(size for size in {low, high, *powers} if low <= size <= high)
    while len(sizes) > MOST_GRAPHS:
        narrowest = min(range(1, len(sizes) - 1), key=lambda i: sizes[i + 1] / sizes[i - 1])
        del sizes[narrowest]
    return sizes

"""Asking TensorRT how large a slot must be, and choosing the shapes that get a graph."""

import itertools
import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field

from asynctrt.backends.tensorrt.context import Context
from asynctrt.backends.tensorrt.engine import Engine
from asynctrt.errors import InputError, RefusedError
from asynctrt.options import Options
from asynctrt.planning.lengths import MOST_SIZES, batch_sizes
from asynctrt.planning.memory import input_sizes
from asynctrt.planning.profiles import Profile, Profiles
from asynctrt.planning.state import StatePlan
from asynctrt.policy import POLICY
from asynctrt.spec import FREE, Shape, Shapes

# Four streams keep a GPU full; more cost memory and make batches smaller.
DEFAULT_STREAMS = 4
_MOST_GRAPHS_IN_ALL = 40
_MOST_GRAPHS_OF_IMAGES = 12  # TensorRT-RTX takes seconds and half a gigabyte for each.
_MOST_CORNERS = 256


@dataclass
class Survey:
    output_sizes: list[int]
    activations: int = 0
    growing: list[str] = field(default_factory=list)
    """The outputs whose size depends on the inputs' values."""
    valid: dict[int, Shapes] = field(default_factory=dict)
    """For each profile, shapes that it accepts."""
    largest: dict[int, Shapes] = field(default_factory=dict)
    """And the largest such shapes."""
    graph_shapes: list[Shapes] = field(default_factory=list)
    has_other_shapes: bool = False
    """Whether batches may have shapes besides these, even if they are padded to more rows."""
    has_detour: bool = False
    resident: set[str] = field(default_factory=set)
    """The tensors that are sequences' state."""
    unpinned: dict[str, int] = field(default_factory=dict)
    """The state's sizes, if they are too large to be worth pinning."""


def survey(engine: Engine, profiles: Profiles, options: Options, state: StatePlan | None) -> Survey:
    found = Survey([0] * len(engine.outputs))
    # The corners may miss the largest need, so TensorRT's own bound is given up only for a limit.
    narrowing = options.memory_limit is not None and _is_narrowed(engine, profiles)
    padded = state if state and state.may_pad and options.buckets is not False else None
    buckets = profiles.buckets()
    if padded is not None:
        buckets = [(length,) for length in padded.lengths(padded.step_range[0])]
    in_all = _MOST_GRAPHS_IN_ALL if len(max(buckets, default=())) < 2 else _MOST_GRAPHS_OF_IMAGES
    most = min(max(in_all // max(len(buckets), len(profiles)), 2), MOST_SIZES)
    for number, profile in profiles.numbered.items():
        options.progress.check()
        with closing(engine.create_context(for_graphs=False, profile=number)) as context:
            refusals = []
            captured = list(_tuned(profile, buckets, most, padded)) if options.graphs else []
            for shapes in dict.fromkeys([*_corners(profile), *captured]):
                try:
                    _note(found, engine, context, shapes, narrowing)
                except InputError as error:
                    refusals.append(str(error))
                    captured = [other for other in captured if other != shapes]
                else:
                    found.valid.setdefault(number, shapes)
                    both = found.largest.get(number, shapes), shapes
                    found.largest[number] = max(both, key=profiles.input_size)
            if number not in found.valid:
                raise RefusedError(
                    f"no shape in the range was accepted; check shapes=: {refusals[0]}"
                )
            found.graph_shapes += [s for s in captured if s not in found.graph_shapes]
    key = profiles.signature.key
    lengths_vary = any(key(profile.low) != key(profile.high) for profile in profiles)
    found.has_other_shapes = lengths_vary or not found.graph_shapes
    is_counted = found.has_other_shapes or options.memory_limit is None
    found.has_detour = engine.library.is_rtx and is_counted and options.streams != 1
    if not narrowing:
        found.activations = engine.activation_size
    if state is not None:
        found.resident = state.resident
        sizes = zip(
            (*profiles.data, *engine.outputs),
            (*input_sizes(profiles), *found.output_sizes),
            strict=True,
        )
        own = {spec.name: size for spec, size in sizes if spec.name in state.resident}
        found.unpinned = own if sum(own.values()) > POLICY.pinned_state else {}
    return found


def _note(found: Survey, engine: Engine, context: Context, shapes: Shapes, narrowing: bool) -> None:
    outputs = zip(engine.outputs, context.set_shapes(shapes), strict=True)
    for index, (spec, shape) in enumerate(outputs):
        if FREE not in shape:
            size = math.prod(shape) * spec.dtype.itemsize
            found.output_sizes[index] = max(found.output_sizes[index], size)
        elif spec.name not in found.growing:
            found.growing.append(spec.name)
    if narrowing:
        found.activations = max(found.activations, context.activations_needed())


def _is_narrowed(engine: Engine, profiles: Profiles) -> bool:
    built = {tensor.name: tensor.profiles for tensor in engine.inputs}
    return len(profiles) < len(engine.inputs[0].profiles) or any(
        built[spec.name][number].max != spec.max_shape
        for number, profile in profiles.numbered.items()
        for spec in profile.data
    )


def _corners(profile: Profile) -> Iterator[Shapes]:
    """An output need not be largest when every input is, so the corners of the range are tried."""
    yield profile.opt
    yield profile.low
    for_each_input = (
        itertools.product(*map(dict.fromkeys, zip(high, low, strict=True)))
        for high, low in zip(profile.high, profile.low, strict=True)
    )
    yield from itertools.islice(itertools.product(*for_each_input), _MOST_CORNERS)


def _tuned(
    profile: Profile, buckets: list[Shape], most: int, state: StatePlan | None
) -> Iterator[Shapes]:
    """The opt shapes at a few batch sizes, for each bucket if there are any.

    With `state` the buckets are its lengths, and the steps are the shortest. One longer step comes
    too, so that TensorRT-RTX does not first compile its kernels for a length of one.
    """
    low, high = profile.row_limits if profile.rows_vary or state else (1, 1)
    if state is not None and state.step_range[1] > 1:
        yield profile.opt
    for lengths in buckets or [()]:
        for rows in batch_sizes(max(low, 1), high, most):
            shapes = state.tuned(profile, rows, *lengths) if state else profile.tuned(rows, lengths)
            if profile.fits(shapes):
                yield shapes

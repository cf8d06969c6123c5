"""One batch in one slot: its phases, and where each request's rows lie in the slot's buffers."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, Literal, TypeAlias

from asynctrt.admission.selection import Selection
from asynctrt.admission.state import RequestState, Spot
from asynctrt.backends.protocol import Route, Slot
from asynctrt.errors import ModelError
from asynctrt.execution.rows import survey
from asynctrt.model.loaded import LoadedModel
from asynctrt.scheduling.queue import Part
from asynctrt.signature import Axes
from asynctrt.spec import Array, Shape, Shapes

Phase: TypeAlias = Literal[
    "gathering", "launching", "running", "scattering", "recovering", "done", "abandoned"
]

MOVES: Mapping[Phase, set[Phase]] = {
    "gathering": {"launching", "done", "abandoned"},  # Done, if no request wants it any more.
    "launching": {"running", "recovering", "abandoned"},
    "running": {"scattering", "abandoned"},
    "scattering": {"done", "recovering", "abandoned"},
    "recovering": {"done", "abandoned"},
    "done": set(),
    "abandoned": set(),  # The pool has stopped. The slot may still be running.
}


class Batch:
    def __init__(
        self,
        model: LoadedModel,
        slot: Slot,
        parts: list[Part[RequestState]],
        rows: int,
        size: int,
        sources: list[Sequence[Any]] | None = None,
        key: Shapes | None = None,
    ) -> None:
        """`size` is the `rows` of the parts, with any padding up to a graph. With `key`, they run
        in those shapes and not in their own."""
        first, start, stop = parts[0]
        self.model, self.slot, self.parts, self.key = model, slot, parts, key or first.key
        self.rows = None if first.whole else rows
        self._lay_out(size)
        # Such a request gets the outputs as they are, whether they have its rows or not.
        self.is_one_request = first.whole or stop - start == first.rows == self.launched_rows
        self.has_single_rows = len(parts) == self.rows
        # The padding is that of any request that is shorter than its bucket.
        requests, whole_sources, all_rows, special, self.padding = survey(parts)
        self.requests = requests
        self.errors: dict[RequestState, Exception] = {}  # Each fails only that request.
        self.has_cut_request = not self.is_one_request and rows != all_rows
        # Each part's rows of each input.
        self.sources: list[Sequence[Any]] = sources or (
            list(map(self._cut, parts)) if self.has_cut_request else whole_sources
        )
        self.spots: Sequence[Sequence[Spot]] = ()  # If there is nothing to gather.
        self.in_place: Sequence[RequestState] = ()
        self.computed: Sequence[RequestState] = ()  # Those that the host converts or produces.
        self.selections: Sequence[Selection] = ()
        if special:
            self.in_place = [request for request in special if request.in_place]
            self.computed = [r for r in special if r.converts or (r.produced and not r.in_place)]
            self.selections = [request.selection for request in special if request.selection]
        elif (
            first.spots
            and self.tensors.signature.has_rows_first
            and not (self.has_cut_request or self.padding or sources)
        ):
            spots = [request.spots for request in requests]
            self.spots = spots if all(spots) else ()
        self.is_read_in_place = bool(self.in_place or self.spots)
        # If a mask turns out not to allow its padding, its request runs again from its inputs.
        self.awaits_masks = bool(self.in_place and self.padding and self.padding.masks and not key)

        # The Executor writes these.
        self.phase: Phase = "gathering"
        self.entered: dict[Phase, float] = {}
        self.reading: Sequence[RequestState] = ()  # Those whose inputs it still needs.
        self.failure = ""

    def stage(self) -> Sequence[Array]:
        """The buffers that the requests' inputs go into."""
        return self.slot.stage(self.launch_shapes)

    def is_adopted(self) -> bool:
        """Whether the slot has taken the inputs as they lie, which no caller can write to."""
        is_plain = self.is_one_request and not (self.padding or self.in_place or self.computed)
        may = is_plain and self.requests[0].owns_inputs
        return may and self.slot.adopt(self.launch_shapes, self.sources[0])

    def launch_is_quick(self, route: Route | None) -> bool:
        return self.slot.launch_is_quick(route)

    def launch(self, route: Route | None, is_alone: bool = False) -> None:
        self.slot.launch(self.rows, route, is_alone)

    def outputs(self) -> Sequence[Array]:
        return self.slot.outputs()

    @property
    def gives_away(self) -> Sequence[int]:
        """As the slot's, among the `outputs`."""
        return self.slot.gives_away

    def keep_sources_in_place(self) -> None:
        """None takes the place of what has been gathered, so that no caller's memory is held."""
        nothing = [None] * len(self.sources[0])
        pairs = zip(self.requests, self.sources, strict=True)
        self.sources = [sources if request.in_place else nothing for request, sources in pairs]

    def spans(self) -> list[tuple[int, int]]:
        """The start and stop of each part's rows in the launch."""
        rows = [stop - start for _, start, stop in self.parts]
        return list(pairwise(accumulate(rows, initial=0)))

    def indexes(self, axes: Axes) -> list[Any]:
        """Each part's index in a tensor of the launch."""
        return [...] if self.is_one_request else [axes.span(*span) for span in self.spans()]

    def check_outputs(self, shapes: Shapes) -> None:
        for (name, axes), shape in zip(self.tensors.outputs, shapes, strict=True):
            if not self.is_one_request and axes.rows(shape) != self.launched_rows:
                raise _not_by_row(name, f"shape {shape} for {self.launched_rows} rows")

    def _lay_out(self, size: int) -> None:
        self.tensors = self.model.tensors
        self.launch_shapes, self.launched_rows = self.model.launch_for(self.key, size)
        self.shapes = self.launch_shapes
        """Those of `tensors`, among the launch's."""

    def _cut(self, part: Part[RequestState]) -> Sequence[Any]:
        request, start, stop = part
        if stop - start == request.rows:
            return request.sources
        inputs: Any = zip(self.tensors.signature.inputs, request.sources, strict=True)
        return [s if axes.batch is None else s[axes.span(start, stop)] for axes, s in inputs]


def check_joins(name: str, earlier: Shape, shape: Shape) -> None:
    """For the output of a request that is cut across batches."""
    if earlier != shape:
        raise _not_by_row(name, f"rows that make both {earlier} and {shape}")


def _not_by_row(name: str, found: str) -> ModelError:
    return ModelError(f"output {name!r} has {found}, so it cannot be split; pass batching=False")

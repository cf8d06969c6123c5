"""The pool's record of one request, and the phases that it goes through."""

from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import Any, Literal, TypeAlias

from asynctrt.admission.layouts import Layout
from asynctrt.admission.produced import Produced, Source
from asynctrt.admission.selection import Selection
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.pins import Lease, Pin
from asynctrt.runtime.loop import Condition, Waiter
from asynctrt.spec import Shapes

IS_COMPILED = not __file__.endswith((".py", ".pyc"))
"""Whether the modules that have a .pxd are. They are compiled all together, or not at all."""

Spot: TypeAlias = tuple[Buffer, int, int]
"""Some pinned memory, and the start and stop of an array's bytes in it."""

Phase: TypeAlias = Literal["checked", "queued", "running", "answered", "failed"]

MOVES: Mapping[Phase, set[Phase]] = {
    "checked": {"queued"},
    "queued": {"running", "failed"},
    "running": {"answered", "failed"},  # From when its first rows have a slot.
    "answered": set(),
    "failed": set(),
}


class RequestState:
    """This is the scheduler's `Ticket` too. A new field needs a line in state.pxd."""

    __slots__ = (
        *("key", "rows", "room", "priority", "place", "deadline", "in_bulk", "taken", "turn"),
        *("sources", "whole", "padding", "in_place", "produced", "converts", "pins", "selection"),
        *("is_late", "is_plain", "spots", "defaulted", "is_part", "owns_inputs", "row_errors"),
        *("sequence", "step_length", "to_undo", "is_over"),
        *("phase", "arrived", "started", "readers", "leases", "error"),
        *("outputs", "caller", "changed", "on_end"),
    )
    key: Shapes
    turn: int
    arrived: float
    started: float
    leases: Sequence[Lease]  # Only if it has pins.
    step_length: int  # Only if it is a step whose state grows.

    def __init__(self, sources: Sequence[Source], layout: Layout) -> None:
        # What was asked for. The Checker writes these.
        self.key, self.rows, self.room, self.whole, self.padding = layout
        self.sources = sources  # The data inputs, in the model's order, until they are consumed.
        self.in_place = False  # Whether a GPU reads some of them where they lie.
        self.produced = False
        self.defaulted: Sequence[int] = ()  # The sources that the caller left out.
        self.converts: Literal[False, "checked", "unchecked"] = False  # While it is gathered.
        self.pins: Sequence[Pin] = ()
        self.selection: Selection | None = None
        self.spots: Sequence[Spot] = ()  # Where each source lies, if all are in a map's arenas.
        self.is_plain = True  # Plain host arrays of the model's dtypes, and all the outputs.
        self.priority: float = 0
        self.place: int | None = None
        self.deadline, self.in_bulk = inf, False
        self.is_part = False  # One stage's share of a request, which is counted itself.
        self.owns_inputs = False  # Whether earlier stages made them all.

        # What has become of it. The RequestTable writes these.
        self.phase: Phase = "checked"
        self.taken = self.readers = 0  # The readers are the batches that still need its inputs.
        self.is_late = False
        self.error: BaseException | None = None
        self.outputs: dict[str, Any] = {}  # The request's batches fill this.

        # If it is a chunk of a map's items, each of which counts as a request and fails alone.
        self.row_errors: dict[int, BaseException] | None = None

        # If it is a step. Its SequenceRecord writes these.
        self.sequence: Any = None
        self.to_undo: Sequence[Produced] = ()
        self.is_over = False  # Whether it has been committed or withdrawn.

        # Who is to be told. Each sets its own.
        self.caller: Waiter | None = None  # The wait inside `infer`. Cancelling it cancels this.
        self.changed: Condition | None = None  # A `Request`'s waits, for `ended` or `consumed`.
        self.on_end: Callable[[], None] | None = None

    @property
    def ended(self) -> bool:
        return not MOVES[self.phase]

    @property
    def consumed(self) -> bool:
        return not self.readers and (self.taken == self.rows or self.ended)

    def tell(self) -> None:
        """It has ended."""
        if (caller := self.caller) is not None and not caller.done():
            caller.set_result(None)
        if self.changed is not None:
            self.changed.notify()
        if self.on_end is not None:
            on_end, self.on_end = self.on_end, None
            on_end()

    def answer(self) -> dict[str, Any]:
        if self.error is not None:
            raise self.error.with_traceback(None)
        return self.outputs

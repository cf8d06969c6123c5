"""What a pool has done and is doing."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from asynctrt.spec import MemoryPlan


@dataclass(frozen=True, kw_only=True)
class Timing:
    """How long something has taken since the pool opened, in seconds.

    The percentiles are within 3%, and are 0 while there is nothing to count.
    """

    count: int = 0
    total: float = 0.0
    p50: float = 0.0
    p90: float = 0.0
    p99: float = 0.0
    buckets: tuple[tuple[float, int], ...] = field(default=(), repr=False)
    """Upper bounds, the last of them infinite, and how many took no longer than each."""


@dataclass(frozen=True, kw_only=True)
class Statistics:
    """A snapshot of a pool. Warm-up and the checks at open are not counted."""

    requests: int
    """Requests accepted so far, whatever became of them."""
    batches: int
    """Batches given to a slot so far."""
    graph_batches: int
    """Those of the batches whose shapes have a CUDA graph."""
    queued: int
    """Requests with rows that wait for a slot."""
    in_flight: int
    """Requests with rows in a slot. A cancelled one counts until that slot is free again."""
    answered: int = 0
    """With the next three, what became of the accepted requests that have ended."""
    failed: int = 0
    cancelled: int = 0
    timed_out: int = 0
    overloaded: int = 0
    """Requests refused with `OverloadedError`."""
    invalid: int = 0
    """Requests refused with `InputError`."""
    rows: int = 0
    """The requests' rows in those batches."""
    padding_rows: int = 0
    """The further rows that were launched to reach a graph's size, or the model's fewest."""
    fill: float = 0.0
    """The mean batch's rows, as a share of `max_batch`."""
    batch_sizes: Mapping[int, int] = field(default_factory=dict, hash=False)
    """For each number of rows, how many batches had it."""
    swaps: int = 0
    truncated: int = 0
    """Texts that were cut to the model's limit."""
    open_sequences: int = 0
    waiting_sequences: int = 0
    """Those that wait for a place, because `max_sequences` are open."""
    request_time: Timing = Timing()
    """For each answered request: from its call to its answer."""
    queue_time: Timing = Timing()
    """For each answered request: from its call until its first row had a slot."""
    copy_in_time: Timing = Timing()
    """For each batch that ran: gathering its inputs into the slot's pinned memory."""
    compute_time: Timing = Timing()
    """From its launch until its end was seen: the upload, the run and the download."""
    copy_out_time: Timing = Timing()
    """Copying each request's rows out of the slot."""
    memory: MemoryPlan | None = None
    """What the pool holds on each of its devices."""

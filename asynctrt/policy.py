"""The tuned numbers, each with its reason. Times are in seconds, and sizes in bytes.

A name in brackets is the row of `python -m tests.benchmarks DIR --only policy` that shows what a
rule is worth.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Policy:
    # Fitting an engine to its model. A change here needs a new `_RULES` in planning/candidates.py.

    light_batch: int = 16 << 20
    """A GPU computes this many values in about the time that a launch takes, so a light model's
    default batch grows to that. [batch size]"""
    most_rows: int = 128
    """More callers than this, woken at once, hold the loop up for a millisecond."""
    most_batch_bytes: int = 64 << 20
    """Of inputs and outputs, by default. Eight slots then pin half a gigabyte. [batch size]"""
    fewest_rows: int = 4
    heavy_row: int = 2 << 20
    """A model that computes this many values for a row gets a profile for exactly one. Shapes that
    may vary cost TensorRT-RTX 330 us in each run of ResNet-50. [one-row profile]"""
    fewest_fixed_rows: int = 8
    """With batches of this many, it gets a profile for exactly a full one too. [full profile]"""
    most_weights: int = 256 << 20
    """Those profiles may hold a copy of the weights, so a larger model gets none."""

    # Transfers

    small_tensor: int = 64 << 10
    """The bus moves this much in the time that starting a copy takes, so such tensors lie side by
    side and share one. [packing]"""
    most_packed: int = 256 << 10
    large_output: int = 512 << 10
    """Handing a batch's output over as it lies saves more than two driver calls cost. [arena]"""
    held_batches: int = 8
    """The arena for those has room for each slot's batch, and for this many that callers hold."""
    largest_arena: int = 384 << 20

    # Sequences

    sequences: int = 1024
    """The default `max_sequences`, if their state fits in both of the next two."""
    state_arena: int = 2 << 30
    state_share: float = 1 / 4
    """Of `memory_limit`."""
    small_constant: int = 1 << 10
    """Sending a constant this small with each step costs less than finding it on the GPU."""
    state_copiers: int = 2
    """Threads for constants and `state()`. With two, one large copy does not hold up the rest."""
    pinned_state: int = 8 << 20
    """Steps never copy a slot's state to or from the host, so more than this is not pinned."""

    # Stages

    backlog_bytes: int = 128 << 20
    """A stage starts no batch while the requests at a later one hold this much between them. More
    would overflow the outputs' arena, into fresh memory that faults."""
    backlog_requests: int = 4096
    most_builds: int = 32
    """For one stage's ranges. Doubling needs far fewer, so past this a client is to blame."""
    fallback_streams: int = 8
    """What falls back seldom batches, so several requests run at once, on up to half the cores."""

    # Texts and photos

    batch_tokens: int = 16384
    """In a full batch of texts. That is 128 short ones, or 32 of BERT's longest."""
    spare_work: int = 2048 * (90 << 20)
    """In tokens times bytes of weights. Padding MiniLM's texts by this many costs a GPU less than
    another batch costs the loop."""
    collated_ahead: int = 1024
    """Items beyond those that fill the model's streams, so that collating overlaps the runs."""

    # Fairness

    oldest_every: int = 8
    """Every this many batches the oldest request leads, so that no priority or shape starves."""
    batches_per_turn: int = 4
    """A request of more batches than this then goes to the back, and lets the others have a turn.
    Shorter ones keep their order, since sharing would make all of them late."""
    late_factor: float = 1.5
    """A request with less time left than this many batches take gives way to the others. Otherwise
    an overloaded pool launches only those that are about to time out. [late requests last]"""
    deadline_grain: float = 500e-6
    """Requests whose deadlines lie this close become late together. Each times out at its own."""
    second_look: float = 0.05
    """If the loop was blocked, an overdue batch may have ended unseen. It has this long to show."""

    padding_to_spare: int = 4
    """A batch is padded to this many times its size, if that spares compiling kernels for it."""
    least_filled: float = 0.8
    """On a saturated GPU, a batch that would fill less of its graph takes the next size down, since
    its padding would take the other batches' time. [less padding]"""

    # The loop's time

    tick_time: float = 120e-6
    """A tick that has taken this long lets other tasks run before it goes on. [tick limit]"""
    tick_share: float = 1 / 4
    """Where those tasks take long, giving way costs as much, so a tick may take this share of
    their last turn. [tick limit]"""
    map_time_slice: float = 400e-6
    """Neither a map's source nor its consumer need ever await, so both give way this often."""
    gil_interval: float = 5e-3
    """A busy loop pauses when no thread has come back for Python's own switch interval. On some
    hosts a thread otherwise waits for seconds, and on others this changes nothing. [pause]"""
    gil_pause: float = 100e-6
    """Long enough for a thread to wake. [pause]"""

    # Preparing a map's items

    fewest_preparers: int = 4
    """There is a thread for each core, but some must be left to run while others wait for files."""
    most_preparers: int = 32
    preparing_tasks: int = 64
    prepared_ahead: int = 64
    """The loop hands out items in bursts, and the threads should not run dry between two."""
    fewest_prepared_alone: float = 1000
    """Items a second. With fewer, their calls are too long for one thread to be worth trying."""
    preparing_trial: float = 0.03
    between_trials: float = 2.0
    collecting_interval: float = 8e-3
    """What one thread alone has prepared waits about this long for others to fill a batch."""
    fewest_collected: int = 16
    map_bytes: int = 1 << 30
    """A frame may be far larger than its rows, so this bounds the frames in a map's window."""
    whole_frames: int = 512 << 20
    """A video's frames wait in maps as they are, up to this much in the process. Past it the model
    is behind, so there is time to warp each by itself and let the frame go."""

    # Copies on the host

    converted_at_once: int = 4 << 10
    """An input this small is converted as it arrives. The copy costs about what a ticket does."""
    share: int = 3 << 19
    """The loop copies this much at a turn, which is a quarter of a millisecond's work. [shares]"""
    most_shares: int = 5
    """A batch that would leave it more to do than this goes to the workers. [copy workers]"""
    copy_load: float = 0.45
    """So does any of several shares, once copying takes this much of a core: the requests' other
    work needs the rest. Until then the loop is quicker, and cheaper. [copies on the loop]"""
    copy_load_window: float = 20e-3
    """That load is measured over some ten batches."""
    conversion_cost: int = 4
    """Converting an array takes about this many times as long as copying it."""
    short_row: int = 2048
    """Rows this short are padded together, since a call for each costs more than a second copy."""
    worker_share: int = 24 << 20
    """A gather is divided among as many workers as it has shares of this size."""
    copy_workers: int = 8
    """Enough to keep up with PCIe where one core copies 5 GB a second. They start as they are
    needed, and take at most half of the cores. [eight workers]"""
    smallest_streamed: int = 256 << 10
    """Compiled code writes this much pinned memory past the cache. [streaming copies]"""
    large_allocation: int = 2 << 20
    """Fresh memory faults as it is filled, so more than this is filled in a thread."""
    recycled_allocation: int = 128 << 10
    """malloc reuses blocks up to this size, so the loop fills twice as much of them."""
    large_device_allocation: int = 32 << 20
    """Finding this much new device memory can take a millisecond, so it is done in a thread."""
    smallest_pinned_item: int = 32 << 10
    """For a smaller item of a map, a second copy costs less than tracking it in pinned memory."""

    # Polling for the end of a batch

    wake_early: float = 120e-6
    """The loop sleeps until this long before the expected end, which covers waking. [pacing]"""
    nap: float = 175e-6
    """A core that idles for longer sleeps deeply, and wakes late with cold caches. So beside a
    batch that runs alone, it sleeps this long at a time. [naps]"""
    nap_below: float = 3e-3
    """For a longer batch, that is not worth the waking."""
    wake_early_from_nap: float = 50e-6
    """Waking from a nap is quicker."""
    watch_past: float = 100e-6
    """The pacer then polls closely until at least this long after the expected end."""
    close_interval: float = 25e-6
    """Polling closely means this often, or without pause for a batch that runs alone."""
    backoff: float = 1 / 16
    """After that it sleeps for this share of the time spent, which bounds the delay it adds."""
    longest_sleep: float = 2e-3
    """So that a batch which ends far earlier than expected is noticed."""
    spin_slice: float = 100e-6
    """The longest that it polls without letting other tasks run."""


POLICY = Policy()

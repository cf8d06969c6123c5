"""A backend for y = 2x + 1 whose launches end when the test says so."""

import threading
from types import SimpleNamespace

import anyio
import numpy as np

from asynctrt import Decision, InputSpec, TensorSpec
from asynctrt.findings import Findings
from asynctrt.planning.memory import plan_memory
from asynctrt.planning.profiles import Profiles


class SteppedSlot:
    place = None
    gives_away = ()

    def __init__(self, backend):
        self.backend = backend
        self.finished = True

    def stage(self, shapes):
        assert self.finished, "staged while running"
        self.backend.on_stage()
        self.x = np.full(shapes[0], np.nan, np.float32)
        return [self.x]

    def launch_is_quick(self, route):
        return True

    def launch(self, rows, route, is_alone=False):
        self.backend.on_launch()
        self.finished = False
        self.backend.running.append(self)
        self.backend.launches.append(self.x[:rows].copy())
        self.backend.changed.set()

    def has_graph(self, shapes):
        return False

    def done(self):
        self.backend.on_look()
        return self.finished

    def wait(self):
        self.backend.on_wait()
        self.finished = True

    def outputs(self):
        assert self.finished, "read while running"
        return [2 * self.x + self.backend.offset]


class SteppedBackend:
    device = "cpu"
    device_name = "stepped"
    gpu = None
    precaution = ""
    graphs = Decision(False, "stepped")
    gpus = graph_shapes = growing_outputs = ()
    survives_bad_values = True
    spread = 1
    saturating = None
    has_second_slots = prefers_few_shapes = has_too_many_shapes = False

    def __init__(self):
        self.launches = []
        self.running = []
        self.changed = anyio.Event()
        self.closed = threading.Event()
        self.on_load = self.on_stage = self.on_launch = self.on_look = lambda: None
        self.on_apply = self.on_wait = lambda: None
        self.offset = 1

    def load(self, plan, device):
        options = plan.options
        self.on_load()
        dtype, largest = np.dtype(np.float32), (options.max_batch, 1 << 22)
        self.profiles = Profiles(
            {0: [InputSpec("x", dtype, (-1, -1), (1, 1), largest, largest)]}, Findings()
        )
        self.outputs = [TensorSpec("y", dtype, (-1, -1))]
        self.slots = [SteppedSlot(self) for _ in range(options.streams)]
        self.second_slots = {
            slot: SteppedSlot(self) for slot in self.slots if self.has_second_slots
        }
        self.memory = plan_memory(options, 1, weights=0, activations=0, buffers=0, pinned=0)
        return self

    def is_new(self, shapes):
        return False

    def prepare_refit(self, weights):
        def apply():
            assert all(slot.finished for slot in self.slots), "refitted while running"
            self.on_apply()
            self.offset = float(weights["one"])

        return apply

    def close(self):
        self.closed_while_running = not all(slot.finished for slot in self.slots)
        self.closed.set()

    async def launched(self, count):
        """Wait until there have been this many launches in all."""
        while len(self.launches) < count:
            self.changed = anyio.Event()
            await self.changed.wait()

    def finish(self, index=0):
        self.running.pop(index).finished = True

    def finish_everything(self):
        """Let every launch end, now and from now on."""

        def finish_all():
            while self.running:
                self.finish()

        self.on_look = finish_all

    @property
    def batches(self):
        """For each launch, the `value` from which each row was made by `models.rows`."""
        return [[int(row[0] // 1000) for row in x] for x in self.launches]


def counted_batch(rows, now):
    """As much of a batch as the metrics read."""
    slot = SimpleNamespace(has_graph=lambda shapes: False)
    entered = {"gathering": now}
    return SimpleNamespace(
        slot=slot, rows=rows, launched_rows=rows, launch_shapes=(), entered=entered
    )

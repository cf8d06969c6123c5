"""The four checks of `verify`. They drive a backend's slots directly, to vary one thing each."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from asynctrt.backends.protocol import Backend, Slot
from asynctrt.checking.expected import largest_error
from asynctrt.checking.reference import Reference
from asynctrt.cli.comparison import Tally
from asynctrt.cli.samples import Sample
from asynctrt.errors import InputError, ModelError
from asynctrt.spec import Array, Decision

_MOST_ROWS_ALONE = 8
_DISTINCT_INPUTS = 4
_STREAMS_SECONDS = 10


class Checks:
    def __init__(
        self, backend: Backend, batching: Decision, samples: Sequence[Sample], tolerance: float
    ) -> None:
        self._backend = backend
        self._batching = batching
        self._samples = samples
        self._tolerance = tolerance
        self._names = [spec.name for spec in backend.outputs]
        chosen = backend.profiles.findings.chosen
        self._excused = chosen if len(chosen) < len(self._names) else ()
        self.first_failure: Sample | None = None
        """Against the reference."""

    def against_reference(self, reference: Reference | None) -> Tally:
        tally = Tally("engine against ONNX Runtime", self._tolerance, excused=self._excused)
        if reference is None:
            tally.skipped = "give the engine's ONNX model with --onnx"
            if self._backend.gpu is None:
                tally.skipped = "on the CPU, ONNX Runtime is the engine"
            return tally
        order = [spec.name for spec in reference.outputs]
        if missing := set(self._names) - set(order):
            raise ModelError(f"the ONNX model lacks the engine's outputs {sorted(missing)}")
        for sample in self._samples:
            exact, kept = sample.unpadded(), sample.padding.kept if sample.padding else {}
            named = {
                s.name: a for s, a in zip(self._backend.profiles.data, exact.arrays, strict=True)
            }
            outputs = reference.run(named, sample.values)
            expected = [outputs[name] for name in self._names]
            found = [
                a[kept.get(n, ...)] for n, a in zip(self._names, self._run(sample), strict=True)
            ]
            tally.add(self._names, found, expected, _label(exact))
            if tally.failures and self.first_failure is None:
                self.first_failure = sample
        return tally

    def batched_against_single(self) -> Tally:
        tally = Tally("batched against single", self._tolerance, f"batching is {self._batching}")
        if not self._batching:
            return tally
        tally.excused = self._excused
        tally.skipped = "a launch takes one number of rows only"
        for sample in self._samples:
            ranges = self._backend.profiles.row_ranges(sample.key)
            fewest = max(min(low for low, _ in ranges), 1)
            batch = self._with_neighbours(sample, fewest, ranges)
            rows = batch.size
            together = self._run(batch)
            for row in range(min(rows, _MOST_ROWS_ALONE) if rows > fewest else 0):
                alone = self._row(self._run(batch.rows(row, 1).rows(0, fewest)), 0)
                tally.add(self._names, self._row(together, row), alone, _label(batch))
        return tally

    def many_streams_against_one(self, runs: int, stop: threading.Event) -> Tally:
        """Each slot is compared with itself, so any difference counts if it repeats when alone."""
        slots, first = self._backend.slots, self._samples[0]
        if self._batching:  # The smallest launches overlap the most.
            fewest = max(min(low for low, _ in self._backend.profiles.row_ranges(first.key)), 1)
            inputs = [first.rows(row, fewest) for row in range(_DISTINCT_INPUTS)]
        else:
            inputs = [first]
        alone, again = ([[self._run(s, slot) for s in inputs] for slot in slots] for _ in "12")
        repeats = all(
            not largest_error(a, b)
            for own, own_again in zip(alone, again, strict=True)
            for x, y in zip(own, own_again, strict=True)
            for a, b in zip(x, y, strict=True)
        )
        tally = Tally("many streams against one", 0.0 if repeats else self._tolerance)
        if len(slots) < 2:
            tally.skipped = "there is one stream"
            return tally
        counting = threading.Lock()
        deadline = time.perf_counter() + _STREAMS_SECONDS

        def drive(place: int) -> None:
            for turn in range(place, runs, len(slots)):
                if stop.is_set() or (turn > place and time.perf_counter() > deadline):
                    return
                which = (turn // len(slots) + place) % len(inputs)
                found = self._run(inputs[which], slots[place])
                with counting:
                    tally.add(self._names, found, alone[place][which], _label(inputs[which]))

        with ThreadPoolExecutor(len(slots)) as threads:
            list(threads.map(drive, range(len(slots))))
        return tally

    def graph_against_plain(self) -> Tally:
        """This drops the backend's graphs, so the checks that follow run plain launches."""
        backend = self._backend
        tally = Tally("graph against plain", self._tolerance, f"graphs are {backend.graphs}")
        tally.excused = self._excused
        if backend.graphs:
            tally.skipped = "no graph has these inputs' shapes; give them as --opt-shapes"
        signature, chosen = backend.profiles.signature, []
        for shapes in backend.graph_shapes:
            key = signature.key(shapes)
            for sample in [sample for sample in self._samples if sample.key == key][:1]:
                if self._batching:  # Twice, with other values: a stale replay would show.
                    chosen += [sample.rows(first, signature.rows(shapes)) for first in (0, 1)]
                elif sample.shapes == shapes:
                    chosen.append(sample)
        replayed = [self._run(sample) for sample in chosen]
        backend.drop_graphs()
        for sample, found in zip(chosen, replayed, strict=True):
            tally.add(self._names, found, self._run(sample), _label(sample))
        return tally

    def _with_neighbours(
        self, sample: Sample, fewest: int, ranges: list[tuple[int, int]]
    ) -> Sample:
        rows = sample.size
        more = [max(low, fewest + 1) for low, high in ranges if high > fewest]
        return sample.rows(0, min(more)) if rows <= fewest and more else sample

    def _run(self, sample: Sample, slot: Slot | None = None) -> list[Array]:
        return sample.run(slot or self._backend.slots[0])

    def _row(self, outputs: list[Array], row: int) -> list[Array]:
        signature, named = self._backend.profiles.signature, zip(self._names, outputs, strict=True)
        return [output[signature[name].span(row, row + 1)] for name, output in named]


def runnable(backend: Backend, samples: Sequence[Sample]) -> tuple[list[Sample], list[str]]:
    """Random samples, less those that the model itself refuses; and a line for each of those."""
    kept, refusals = [], []
    tuned = {profile.signature.key(profile.opt) for profile in backend.profiles}
    for sample in samples:
        try:
            sample.run(backend.slots[0])
        except InputError as refusal:
            kind = "the opt shapes" if sample.key in tuned else "the shapes"
            refusals.append(f"{kind} {_label(sample)} cannot run: {refusal}")
        else:
            kept.append(sample)
    if not kept:
        raise InputError(f"the model refuses random inputs, so give --inputs: {refusals[0]}")
    return kept, refusals


def _label(sample: Sample) -> str:
    return ", ".join(map(str, sample.shapes))

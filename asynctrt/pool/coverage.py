"""The requests that are one engine's to answer or refuse, since no wider one would do more."""

import numpy as np

from asynctrt.admission.interface import Feed
from asynctrt.admission.shared_inputs import MOST_BYTES
from asynctrt.planning.open_range import Range, Sizes
from asynctrt.pool.runner import Runner
from asynctrt.spec import FREE


class Coverage:
    def __init__(self, runner: Runner, asked: Range | None, *, is_capped: bool) -> None:
        """With no range asked for, it has its plan's. If it `is_capped`, the user set its rows."""
        self.runner, self.asked, self._is_capped = runner, asked, is_capped
        self.last_used = 0.0
        specs, profiles = runner.inputs, runner.checker.profiles
        self._batches = bool(runner.checker.batching) and profiles.findings.splitting.allows
        self._rows = {
            name: axis
            for name, spec in specs.items()
            if spec.min_values is None
            and (axis := profiles.signature[name].batch) is not None
            and (spec.shape[axis : axis + 1] == (FREE,) or profiles.findings.is_freed)
        }
        self._shared = [n for n, s in specs.items() if s.min_values is None and n not in self._rows]
        low, opt, high = (
            {name: getattr(spec, end) for name, spec in specs.items()}
            for end in ("min_shape", "opt_shape", "max_shape")
        )
        self.range = asked or Range(low, opt, high, [], self._rows)

    def takes(self, feed: Feed, sizes: Sizes) -> bool:
        point = self.range.point(sizes)
        return self.range.holds(point, {}) or (
            self.range.holds(point, self._rows) and self.splits(feed, sizes)
        )

    def splits(self, feed: Feed, sizes: Sizes) -> bool:
        """Whether the rows may outnumber a batch's. Beyond `max_batch=`, they must."""
        counts = {sizes.shapes[name][axis : axis + 1] for name, axis in self._rows.items()}
        shared = [feed[name] for name in self._shared]
        is_comparable = all(isinstance(value, np.ndarray) for value in shared)
        is_small = is_comparable and sum(value.nbytes for value in shared) <= MOST_BYTES
        can_cut = self._batches and len(counts) <= 1 and (0,) not in counts and is_small
        return self._is_capped or can_cut

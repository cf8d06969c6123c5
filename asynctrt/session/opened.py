"""One of a session's pools, and the calls that it takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from asynctrt.admission.shared_inputs import MOST_BYTES
from asynctrt.blocking.client import open_blocking, pool_of
from asynctrt.graph.source import Model
from asynctrt.planning.open_range import Range
from asynctrt.pool.pool import profiles_of
from asynctrt.session.interface import Call
from asynctrt.spec import FREE, Buckets


def states_ranges(options: Mapping[str, Any]) -> bool:
    buckets = options.get("buckets")
    has_lengths = isinstance(buckets, Buckets) and buckets.lengths is not None
    return has_lengths or any(options.get(name) for name in ("shapes", "axes", "profiles"))


class Opened:
    def __init__(self, model: Model, options: Mapping[str, Any], asked: Range | None) -> None:
        """Without a range, the pool takes the one in the options, or chooses its own."""
        shapes = {"shapes": asked.as_option()} if asked else {}
        self.pool = pool = open_blocking(model, **{**options, **shapes})
        self.asked = asked
        self.last_used = 0
        self._is_the_users = states_ranges(options)
        self._is_capped = options.get("max_batch") is not None
        self._batches = bool(pool.batching) and profiles_of(pool_of(pool)).findings.splitting.allows
        specs, signature = pool.inputs, profiles_of(pool_of(pool)).signature
        self._rows = {
            name: axis
            for name, spec in specs.items()
            if spec.min_values is None
            and (axis := signature[name].batch) is not None
            and spec.shape[axis : axis + 1] == (FREE,)
        }
        self._shared = [n for n, s in specs.items() if s.min_values is None and n not in self._rows]
        low, opt, high = (
            {name: getattr(spec, end) for name, spec in specs.items()}
            for end in ("min_shape", "opt_shape", "max_shape")
        )
        self.range = asked or Range(low, opt, high, [], self._rows)

    def takes(self, call: Call) -> bool:
        """Whether the call is this pool's to answer or refuse, since no wider one would do more."""
        if self._is_the_users:
            return True
        point = self.range.point(call)
        return self.range.holds(point, {}) or (
            self.range.holds(point, self._rows) and self.splits(call)
        )

    def splits(self, call: Call) -> bool:
        """Whether its rows may outnumber a batch's. Beyond `max_batch=`, they must."""
        counts = {call.shapes[name][axis : axis + 1] for name, axis in self._rows.items()}
        if (0,) in counts:
            return False
        shared = [call.feed[name] for name in self._shared]
        is_comparable = all(isinstance(value, np.ndarray) for value in shared)
        is_small = is_comparable and sum(value.nbytes for value in shared) <= MOST_BYTES
        return self._is_capped or (self._batches and len(counts) <= 1 and is_small)

"""Inputs with no rows. A batch has one copy of each, so only requests with equal ones may merge."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from asynctrt.admission.conversion import convert
from asynctrt.admission.produced import Source
from asynctrt.planning.profiles import Profiles
from asynctrt.spec import Array, Shape

MOST_BYTES = 64 << 10  # Comparing more would hold up the loop.
ALONE = -1

_KEPT = 256
_numbers = itertools.count()


class SharedInputs:
    def __init__(self, profiles: Profiles) -> None:
        self._specs = [(index, profiles.data[index]) for index in profiles.signature.shared]
        self._copies = functools.lru_cache(_KEPT)(self._copy)

    def share(self, sources: list[Source]) -> int:
        """Returns a number that stands for their values, or ALONE if they cannot be compared.

        They are replaced by the pool's own copies, since a caller who leaves may overwrite theirs
        while the batch is gathered for others.
        """
        contents, size = [], 0
        for index, spec in self._specs:
            source = sources[index]
            if not isinstance(source, np.ndarray) or (size := size + source.nbytes) > MOST_BYTES:
                return ALONE
            array = source if source.dtype == spec.dtype else convert(spec, source)
            contents.append((source.shape, array.tobytes()))
        number, copies = self._copies(tuple(contents))
        for (index, _), copy in zip(self._specs, copies, strict=True):
            sources[index] = copy
        return number

    def _copy(self, contents: Sequence[tuple[Shape, bytes]]) -> tuple[int, list[Array]]:
        pairs = zip(self._specs, contents, strict=True)
        copies = [
            np.frombuffer(data, spec.dtype).reshape(shape) for (_, spec), (shape, data) in pairs
        ]
        return next(_numbers), copies

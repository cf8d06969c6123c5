"""A map's items, from when they are read until their results are yielded."""

from pathlib import PurePath
from typing import Any

import numpy as np

from asynctrt.admission.state import RequestState
from asynctrt.pool.way import Way
from asynctrt.runtime.failures import for_caller

RAW = str, bytes, PurePath
"""Texts and photos. Those that follow each other go in one request, which is called a chunk."""


class Entry:
    """One item, or a chunk of them."""

    __slots__ = ("chunk", "index", "item", "outcome", "share", "way")
    way: Way  # Once it has a request.

    def __init__(self, index: int, item: object, chunk: list[Any] | None = None) -> None:
        self.index, self.item, self.chunk = index, item, chunk
        self.share = 1  # Of the window.
        self.outcome: RequestState | BaseException | None = None  # None while it is prepared.

    def results(self) -> list[Any]:
        """A chunk's: for each item, its outputs or its error."""
        assert self.chunk is not None
        request = self.outcome
        if isinstance(request, BaseException) or request is None or request.error is not None:
            error: Any = getattr(request, "error", request)
            return [for_caller(error) for _ in self.chunk]
        found: list[Any] = [{} for _ in self.chunk]
        for name, output in request.outputs.items():
            for own, row in zip(found, map(np.ndarray.copy, output[:, None]), strict=True):
                own[name] = row
        for number, error in (request.row_errors or {}).items():
            found[number] = error
        return found

"""A session's pools: usually one, which a wider one replaces.

- A call that an open pool takes goes straight to it, with no lock.
- Of the others, one at a time widens, and the rest wait to see whether that serves them too.
- A new pool is on trial until it has answered the call that opened it. So a call that the model
  rejects changes no range. The pool stays, to refuse the next such call without a build.
- A pool that is replaced finishes its calls. One that comes too late starts again.
"""

import functools
import itertools
import logging
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from asynctrt.blocking.client import BlockingPool
from asynctrt.errors import AsyncTRTError, DeviceError, InputError, ModelError, PoolClosedError
from asynctrt.graph import onnx_file
from asynctrt.graph.source import Model, Source
from asynctrt.model.devices import settled
from asynctrt.options import Options
from asynctrt.planning.open_range import LastRange, Range
from asynctrt.planning.range_search import RangeSearch, needs_a_call
from asynctrt.pool.pool import Outputs
from asynctrt.session.interface import Call
from asynctrt.session.opened import Opened, states_ranges

if TYPE_CHECKING:
    from asynctrt.planning.shape_check import ShapeCheck

logger = logging.getLogger(__name__)

MOST_POOLS = 4  # There are several only if no one range holds all the calls.
_MOST_REFUSALS = 256


class Pools:
    def __init__(self, source: Source, given: Mapping[str, Any], options: Options) -> None:
        """`given` has the arguments for `open_pool`, and `options` the same once checked."""
        self._source, self._given, self._options = source, dict(given), options
        self._last = LastRange(source, options)
        self._serving: tuple[Opened, ...] = ()  # The newest first.
        self._on_trial: Opened | None = None
        self._refusals: dict[str, str] = {}
        self._uses = itertools.count(1)
        self._changed = threading.Condition()
        self._widener: int | None = None  # The thread.
        self._is_closed = False
        self._process: int | None = None  # The one that first opened a pool.
        if states_ranges(given) or not needs_a_call(source, options):
            self._process = os.getpid()
            self._serving = (self._open(None),)

    @property
    def newest(self) -> BlockingPool | None:
        return next((opened.pool for opened in self._serving), None)

    def infer(self, call: Call, outputs: Sequence[str] | None) -> tuple[Outputs, BlockingPool]:
        """The answer, and the pool that gave it."""
        try:
            while opened := self._taker(call) or self._wait_for_a_taker(call):
                opened.last_used = next(self._uses)
                try:
                    return opened.pool.infer(call.feed, outputs=outputs), opened.pool
                except PoolClosedError:
                    if opened in self._serving:
                        raise
            return self._widen(call, outputs)
        finally:
            if self._widener == threading.get_ident():
                with self._changed:
                    self._widener = None
                    self._changed.notify_all()

    def close(self) -> None:
        if self._is_inherited():
            return
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._widener in (None, threading.get_ident()))
            closing = [*self._serving, *filter(None, [self._on_trial])]
            self._serving, self._on_trial = (), None
        for opened in closing:
            opened.pool.close()

    def _is_inherited(self) -> bool:
        return self._process not in (None, os.getpid())

    def _taker(self, call: Call) -> Opened | None:
        return next((opened for opened in self._serving if opened.takes(call)), None)

    def _wait_for_a_taker(self, call: Call) -> Opened | None:
        """None means that it is the caller's turn to widen."""
        if self._is_inherited():
            raise AsyncTRTError(
                "this session belongs to the process that was forked, and neither threads nor "
                "CUDA survive a fork; make the session in each worker, after forking"
            )
        self._process = os.getpid()
        with self._changed:
            while not self._is_closed:
                if opened := self._taker(call):
                    return opened
                if self._widener is None:
                    self._widener = threading.get_ident()
                    return None
                self._changed.wait()
        raise PoolClosedError("the session is closed")

    def _widen(self, call: Call, outputs: Sequence[str] | None) -> tuple[Outputs, BlockingPool]:
        if refusal := self._refusals.get(str(call)):
            raise ModelError(refusal)
        if self._on_trial and self._on_trial.takes(call):
            self._on_trial.pool.infer(call.feed, outputs=outputs)  # A bad call ends here.
        opened = self._try(call, is_split=all(own.splits(call) for own in self._serving))
        if not opened.takes(call):  # Only an open pool can tell that it will not split rows.
            opened = self._try(call, is_split=False)
        answer = opened.pool.infer(call.feed, outputs=outputs)
        self._adopt(opened)
        return answer, opened.pool

    def _try(self, call: Call, *, is_split: bool) -> Opened:
        """Put on trial the first range that opens."""
        kind: type[AsyncTRTError] = ModelError
        reason = "there is no range that the model takes"
        for asked in self._ranges(call, is_split):
            if self._on_trial and self._on_trial.asked == asked:
                return self._on_trial
            dropped, self._on_trial = self._on_trial, None
            _retire(filter(None, [dropped]))
            try:
                self._on_trial = self._open(asked)
                return self._on_trial
            except (ModelError, DeviceError, InputError) as error:
                kind, reason = type(error), str(error)  # Frames would keep the session alive.
                logger.info("the range %s was refused: %s", asked, reason)
        reason = f"cannot open a pool for {call}: {reason}"
        if kind is ModelError:  # A shortage of memory may pass.
            if len(self._refusals) >= _MOST_REFUSALS:
                del self._refusals[next(iter(self._refusals))]
            self._refusals[str(call)] = reason
        raise kind(reason)

    def _ranges(self, call: Call, is_split: bool) -> Iterator[Range | None]:
        before = self._serving[0].range if self._serving else self._last.read()
        any_length = before.rows if before and is_split else {}
        if before and not self._serving and before.holds(before.point(call), any_length):
            yield before
        search = RangeSearch(
            self._source,
            self._graph,
            self._options,
            call,
            lambda: settled(self._options.device[0]) == "cpu",
        )
        yield from search.ranges(before, is_split=is_split)

    @functools.cached_property
    def _graph(self) -> "ShapeCheck":
        onnx_file.require("onnx_ir", "finding the ranges of free axes")
        from asynctrt.planning.shape_check import ShapeCheck

        return ShapeCheck(self._source)

    def _open(self, asked: Range | None) -> Opened:
        opened = Opened(cast(Model, self._source), self._given, asked)
        if self._given["device"] == "auto":  # Later pools go to the same device.
            self._given["device"] = opened.pool.device
        return opened

    def _adopt(self, new: Opened) -> None:
        logger.info("the session now takes %s", new.range)
        new.last_used, earlier = next(self._uses), self._serving
        needed = [opened for opened in earlier if not new.range.covers(opened.range)]
        if len(needed) >= MOST_POOLS:
            needed.remove(min(needed, key=lambda opened: opened.last_used))
        with self._changed:
            self._serving, self._on_trial = (new, *needed), None
            self._changed.notify_all()
        _retire(opened for opened in earlier if opened not in needed)
        if new.asked:
            self._last.write(new.asked)


def _retire(pools: Iterable[Opened]) -> None:
    for opened in pools:
        try:
            opened.pool.close()
        except AsyncTRTError as error:  # This is no fault of the call that replaced it.
            logger.warning("a pool that was replaced did not close: %s", str(error))

"""Clients' sequences, by their ids. Steps run in the order in which they arrived.

A step that is refused has not happened. One that is cancelled ends its sequence, since the client
cannot know whether it happened. So does one whose answer is lost.
"""

import asyncio
from contextlib import AsyncExitStack, nullcontext
from typing import Any

import anyio

from asynctrt.server.calls import Answer, Call, Step
from asynctrt.server.models.catalog import Catalog
from asynctrt.server.models.served import ServedModel
from asynctrt.server.refusals import LostAnswer, Refusal

_MOST = 1 << 17

_Key = tuple[str, str, int | str]


class _Session:
    """One id's turn among its calls, and the sequence that it has open."""

    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self.calls = self.arrivals = 0
        self.gaps: set[int] = set()
        """The places of the calls that were cancelled. Each ends the sequence in its turn."""
        self.held = AsyncExitStack()
        self.model: ServedModel | None = None
        self.sequence: Any = None
        self.expiry: asyncio.TimerHandle | None = None

    async def end_at_a_gap(self, place: int) -> None:
        if earlier := {gap for gap in self.gaps if gap < place}:
            self.gaps -= earlier
            await self.end()

    async def end(self) -> None:
        """This does not wait for anything, so no other call comes between."""
        self.model = self.sequence = None
        await self.held.aclose()


class Sequences:
    def __init__(self, catalog: Catalog, idle: float) -> None:
        self._catalog, self._idle = catalog, idle
        self._sessions: dict[_Key, _Session] = {}
        self._waiting: dict[anyio.CancelScope, tuple[str, int | str]] = {}
        self._ending: set[asyncio.Task[None]] = set()

    async def step(self, call: Call, step: Step) -> Answer:
        key = self._key(call.model, call.version, step.sequence)
        if (session := self._sessions.get(key)) is None:
            if len(self._sessions) >= _MOST:
                raise Refusal(429, f"{_MOST:,} sequences are open already; try again later")
            session = self._sessions[key] = _Session()
        elif session.expiry:
            session.expiry.cancel()
        place, has_turn = session.arrivals, False
        session.arrivals += 1
        session.calls += 1
        try:
            with anyio.fail_after(call.time_left()) if session.calls > 1 else nullcontext():
                has_turn = await session.turn.acquire()
            if session.gaps:
                await session.end_at_a_gap(place)
            return await self._in_turn(session, call, step)
        except asyncio.CancelledError:
            session.gaps.add(place)
            raise
        finally:
            if has_turn:
                session.turn.release()
            session.calls -= 1
            if not session.calls:
                await self._rest(key, session)

    async def end(self, model: str, version: str, sequence: int | str) -> None:
        """After any step that is running, and before those that wait."""
        if session := self._sessions.get(key := self._key(model, version, sequence)):
            session.gaps.add(-1)
            if not session.calls:
                await self._rest(key, session)

    def turn_away(self, sequences: set[tuple[str, int | str]]) -> None:
        """Refuse their first steps, but only if every one of them waits for a place."""
        if sequences <= set(self._waiting.values()):
            for waiting, sequence in self._waiting.items():
                if sequence in sequences:
                    waiting.cancel()

    async def close(self) -> None:
        for key in list(self._sessions):
            self._expire(key)
        await asyncio.gather(*self._ending)

    def _key(self, model: str, version: str, sequence: int | str) -> _Key:
        """A client may name the newest version in some of a sequence's steps, and not in others."""
        if (key := (model, version, sequence)) not in self._sessions:
            loaded = [own.version for own in self._catalog.loaded() if own.name == model]
            other = model, "" if version or not loaded else loaded[-1], sequence
            session = self._sessions.get(other)
            if session and session.model and version in ("", session.model.version):
                return other
        return key

    async def _rest(self, key: _Key, session: _Session) -> None:
        await session.end_at_a_gap(session.arrivals)
        if session.expiry:
            session.expiry.cancel()
        if session.model:
            idle = session.model.config.message.sequence_batching.max_sequence_idle_microseconds
            loop = asyncio.get_running_loop()
            session.expiry = loop.call_later(idle / 1e6 or self._idle, self._expire, key)
        else:
            self._sessions.pop(key, None)

    async def _in_turn(self, session: _Session, call: Call, step: Step) -> Answer:
        if not step.start and session.model:
            try:
                answer = await session.model.infer(call, session.sequence)
            except LostAnswer:
                await session.end()
                raise
        else:
            await session.end()
            with await self._catalog.find(call.model, call.version, call.time_left()) as model:
                if not (model.interface.needs_a_sequence or model.servable.memory.sequences):
                    return await model.infer(call)
                answer = await self._begin(session, model, call, step)
        if step.end:
            await session.end()
        return answer

    async def _begin(self, session: _Session, model: ServedModel, call: Call, step: Step) -> Answer:
        if not step.start:
            raise Refusal(
                400,
                f"sequence {step.sequence!r} of model {call.model!r} is not open; its first "
                "request must have the START flag, and it ends when it is idle or cancelled, or "
                "when the models' process restarts",
            )
        try:
            if model.servable.memory.sequences:
                await self._take_a_place(session, model, call, step)
            session.model = session.held.enter_context(model)
            return await model.infer(call, session.sequence)
        except Exception:
            await session.end()
            raise

    async def _take_a_place(
        self, session: _Session, model: ServedModel, call: Call, step: Step
    ) -> None:
        with anyio.fail_after(call.time_left()), anyio.CancelScope() as waiting:
            self._waiting[waiting] = call.model, step.sequence
            try:
                opening = model.servable.sequence(initial=model.controls.initial)
                session.sequence = await session.held.enter_async_context(opening)
            finally:
                del self._waiting[waiting]
        if waiting.cancelled_caught:
            raise Refusal(
                429,
                f"model {call.model!r} has {model.servable.memory.sequences:,} sequences open "
                "(--max-sequences), and too many requests on this stream wait for a place",
            )

    def _expire(self, key: _Key) -> None:
        if session := self._sessions.pop(key, None):
            self._ending.add(ending := asyncio.create_task(session.end()))
            ending.add_done_callback(self._ending.discard)

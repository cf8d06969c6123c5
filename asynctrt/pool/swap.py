"""Replacing a pool's model: in its runner where it has one, or else stage for stage.

A runner keeps its scheduler, so the order and the deadlines carry over.
"""

import logging
from dataclasses import replace

from asynctrt.errors import ModelError, PoolClosedError, RefusedError
from asynctrt.graph.models import Model
from asynctrt.graph.source import Source
from asynctrt.pool.collation import Collator
from asynctrt.pool.raw_stage import RawStage
from asynctrt.pool.router import Opening, Router
from asynctrt.pool.stage import OpenStage
from asynctrt.pool.summary import Summary
from asynctrt.runtime.failures import clear_frames
from asynctrt.runtime.loop import Condition, in_a_thread
from asynctrt.runtime.progress import Progress
from asynctrt.spec import FREE, TensorSpec

logger = logging.getLogger(__name__)


async def swap(router: Router, model: Model | Source) -> None:
    async with router.runners.turn:
        router.check_open()
        old, options = router.root, router.options
        if old.engines and router.raw is None:
            try:
                return await old.swap(model)
            except RefusedError as refusal:
                if not options.fallback or options.state or options.refittable:
                    raise
                clear_frames(refusal)
        raw = router.raw
        router.serve(*await _opened_beside(router, await in_a_thread(router.reopen, model)))
        router.tally.swaps += 1
    logger.info("the new model is serving")
    freed, ends = Condition(), list[object]()

    def ended(error: BaseException | None) -> None:
        ends.append(error)
        freed.notify()

    router.runners.spawn(lambda: _free(router, old, raw), ended)
    return await freed.wait_until(router.loop, lambda: bool(ends))


async def _opened_beside(router: Router, opening: Opening) -> tuple[OpenStage, Collator | None]:
    """Its stages begin with the ranges that the old ones have reached."""
    options, source = (
        replace(opening.plan.options, progress=(progress := Progress())),
        opening.plan.source,
    )
    new = OpenStage(replace(opening.plan, options=options), router.runners)
    ranges = [e.asked for stage in router.root.all() for e in stage.engines[:1] if e.asked]
    router.on_stop(lambda _: progress.stop.set())
    try:
        await new.open(source, ranges)
        gpus = router.runners.gpus
        collator = (
            await in_a_thread(opening.collate, Summary(new, gpus)) if opening.collate else None
        )
        _check_interface(router.summary, Summary(new, gpus, collator), source)
        router.check_open()
    except BaseException:
        progress.stop.set()
        for runner in new.runners():
            router.runners.retire_soon(runner)
        raise
    return new, collator


async def _free(router: Router, old: OpenStage, raw: RawStage | None) -> None:
    def is_unused() -> bool:
        return not ((raw and raw.open) or any(own.root is old for own in router.routed.values()))

    await router.moved.wait_until(router.loop, is_unused)
    if raw is not None and not router.is_stopped:
        router.raws.remove(raw)
        raw.stop(PoolClosedError("the model has been swapped out"))
    await old.stop_changing()
    for runner in old.runners():
        await router.runners.retire(runner)


def _check_interface(old: Summary, new: Summary, name: object) -> None:
    for kind, was, now in (("input", old.inputs, new.inputs), ("output", old.outputs, new.outputs)):
        if list(was) != list(now):
            raise ModelError(
                f"{name} cannot be swapped in: its {kind}s are {list(now)}, not {list(was)}"
            )
        for a, b in zip(was.values(), now.values(), strict=True):
            if a.dtype != b.dtype or not _takes(b, a, is_input=kind == "input"):
                raise ModelError(
                    f"{name} cannot be swapped in: {kind} {a.name!r} is {b.dtype} of shape "
                    f"{b.shape}, not {a.dtype} of shape {a.shape}"
                )


def _takes(new: TensorSpec, old: TensorSpec, *, is_input: bool) -> bool:
    """An output's declared shape may be missing, or say less than its engine's."""
    if len(new.shape) != len(old.shape):
        return not is_input and not (new.shape and old.shape)
    pairs = zip(new.shape, old.shape, strict=True)
    return all(n in (m, FREE) or (m == FREE and not is_input) for n, m in pairs)

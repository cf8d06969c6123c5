"""The checks. Each opens one pool through the public API, and returns a few words on what ran."""

import itertools
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

import anyio

from asynctrt import Buckets, InputError, Pool, RequestCancelledError, State, Stream, Tensor
from asynctrt.checking.expected import largest_error
from asynctrt.cli.self_test import models
from asynctrt.cli.self_test.models import WIDTH
from asynctrt.cli.self_test.trial import CheckFailed, Trial, expect
from asynctrt.spec import Array

MAX_BATCH = 8
OVERLAP_SECONDS = 5.0
_OVERLAP_STREAMS = 4
_WINOGRAD_ERROR = 1e-2  # Of the largest value, as in `verify`.


async def batching(trial: Trial) -> str:
    """Without graphs, so that this check and the next tell the two ways to launch apart."""
    model = models.products()
    async with trial.open(model, max_batch=MAX_BATCH, graphs=False) as pool:
        expect(pool.batching, f"batching is off, because {pool.batching.reason}")
        await trial.send(pool, model, [trial.values(1, WIDTH) for _ in range(8 * MAX_BATCH)])
        expect(pool.statistics().batches < trial.answers, "no requests shared a batch")
        await trial.send(pool, model, [trial.values(rows, WIDTH) for rows in (3, 21, 1, 8, 2)])
        await trial.send(pool, model, [trial.values(1, WIDTH)])
        return f"merged and split into {pool.statistics().batches} batches"


async def graphs(trial: Trial) -> str:
    model = models.products()
    async with trial.open(model, max_batch=MAX_BATCH) as pool:
        expect(pool.graphs, f"graphs are off, because {pool.graphs.reason}")
        for rows in [*range(1, MAX_BATCH + 1)] * 2:  # With new values, so a stale replay shows.
            await trial.send(pool, model, [trial.values(rows, WIDTH)])
        await trial.send(pool, model, [trial.values(1, WIDTH) for _ in range(8 * MAX_BATCH)])
        replays = pool.statistics().graph_batches
        expect(replays, "no graph was replayed")
        return f"from {replays} replays"


async def profiles(trial: Trial) -> str:
    """Each length fits one profile only, and the two take turns."""
    model, ranges = models.any_length(), [{"x": ((1, 2), (4, 8))}, {"x": ((1, 20), (2, 30))}]
    async with trial.open(model, profiles=ranges, buckets=False) as pool:
        expect(len(pool.profiles) == 2, f"the pool has {len(pool.profiles)} of the 2 profiles")
        for _ in range(4):
            shapes = (4, 8), (2, 30), (1, 3), (5, 22)
            await trial.send(pool, model, [trial.values(*shape) for shape in shapes])
        with suppress(InputError):
            await pool.infer(trial.values(1, 12))
            raise CheckFailed("a shape between the profiles was not refused")
    return "on 2 profiles in turn"


async def buckets(trial: Trial) -> str:
    """Long rows go first, so that their values lie where the short ones' padding must go."""
    model, lengths = models.any_length(), range(8, 0, -1)
    async with trial.open(model, max_batch=4, buckets=Buckets([4, 8], {"x": 0})) as pool:
        expect(pool.buckets, f"padding is off, because {pool.buckets.reason}")
        await trial.send(pool, model, [trial.values(1, length) for length in lengths])
        expect(pool.statistics().batches < len(lengths), "no unlike lengths shared a batch")
        await trial.send(pool, model, [trial.values(3, length) for length in lengths])
    return f"{len(lengths)} lengths in 2 buckets"


async def cancellation(trial: Trial) -> str:
    """Each round cancels one turn of the loop later, to catch requests in every phase."""
    model, cancelled = models.products(), 0
    async with trial.open(model, max_batch=MAX_BATCH) as pool:
        for turns in range(24):
            inputs = [trial.values(1 + n % 3, WIDTH) for n in range(3 * MAX_BATCH)]
            requests = [pool.submit(x) for x in inputs]
            for _ in range(turns):
                await anyio.lowlevel.checkpoint()
            ended = [request for request in requests[::2] if request.cancel()]
            cancelled += len(ended)
            for x, request in zip(inputs, requests, strict=True):
                if request not in ended:
                    trial.compare(await request.result(), model.answer(x))
                    continue
                with suppress(RequestCancelledError):
                    await request.result()
                    raise CheckFailed("a cancelled request was answered")
        counted = pool.statistics().cancelled
        expect(counted == cancelled > 0, f"{cancelled} were cancelled, and {counted} counted")
    return f"beside {cancelled} cancelled requests"


async def gpu_inputs(trial: Trial) -> str:
    model = models.products()
    async with trial.open(model, max_batch=MAX_BATCH) as pool:
        stream = Stream(pool.device)
        for rows in (1, 3, 11):
            inputs = [trial.values(rows, WIDTH) for _ in range(4)]
            given = (
                Tensor.from_numpy(inputs[0]).to(pool.device),
                Tensor.from_numpy(inputs[1].T.copy()).to(pool.device).transpose(1, 0),
                inputs[2],
                Tensor.from_numpy(inputs[3]).to(pool.device, stream=stream),  # Still on its way.
            )
            for x, request in zip(inputs, [pool.submit(one) for one in given], strict=True):
                trial.compare(await request.result(), model.answer(x))
            kept = (await pool.infer(given[0], on_device=True))["y"]
            expect(kept.device == pool.device, f"a kept output is on {kept.device}")
            expected = model.answer(inputs[0])
            trial.compare(await pool.infer(kept), model.answer(expected["y"]))
            trial.compare({"y": kept.numpy()}, expected)
    return "contiguous, strided, on a stream, and an output fed back"


async def sequences(trial: Trial) -> str:
    """There are more than places, so some get a place that holds another's last state."""
    model, lengths = models.recurrence(), range(3, 15)

    async def run(pool: Pool, steps: Array) -> None:
        async with pool.sequence() as sequence:
            for count, x in enumerate(steps, 1):
                trial.compare(await sequence.infer(x[None]), model.answer(steps[:count]))
            saved = (await sequence.state())["before"]
            trial.compare({"state": saved}, {"state": model.answer(steps)["y"] / 2})

    opening = trial.open(model, max_batch=4, state=State({"after": "before"}), max_sequences=8)
    async with opening as pool, anyio.create_task_group() as tasks:
        for length in lengths:
            tasks.start_soon(run, pool, trial.values(length, WIDTH))
    return f"in {len(lengths)} sequences"


async def overlapped_convolutions(trial: Trial) -> str:
    """With batching off, single rows run side by side, which has shown a race between kernels.

    Winograd's method works in fractions, and so rounds even whole numbers. Where a run made alone
    is that near to numpy's answer, the overlapped runs must equal it instead.
    """
    model, rounds = models.convolutions(), False
    cases: list[tuple[Array, dict[str, Array]]] = []

    async def run(pool: Pool, first: int, until: float) -> None:
        for turn in itertools.count(first):
            x, expected = cases[turn % len(cases)]
            trial.compare(await pool.infer(x), expected)
            if time.monotonic() >= until:
                return

    opening = trial.open(model, streams=_OVERLAP_STREAMS, batching=False, precision="fp16")
    async with opening as pool:
        for x in [trial.values(*models.PICTURE) for _ in range(3)]:
            alone, expected = await pool.infer(x), model.answer(x)
            if 0 < largest_error(alone["y"], expected["y"]) <= _WINOGRAD_ERROR:
                expected, rounds = alone, True
            trial.compare(alone, expected)
            cases.append((x, expected))
        trial.expect_no_wrong_answer(", even with nothing else running")
        end = time.monotonic() + OVERLAP_SECONDS
        async with anyio.create_task_group() as tasks:
            for first in range(2 * _OVERLAP_STREAMS):
                tasks.start_soon(run, pool, first, end)
        trial.expect_no_wrong_answer(" when runs overlap, so pass streams=1 for such a model")
    against = ", against runs made alone, which round" * rounds
    return f"one row at a time on each of {_OVERLAP_STREAMS} streams{against}"


class Check(NamedTuple):
    run: Callable[[Trial], Awaitable[str]]
    needs_gpu: bool = False


CHECKS = {
    "batching": Check(batching),
    "graphs": Check(graphs, needs_gpu=True),
    "profiles": Check(profiles),
    "buckets": Check(buckets),
    "cancellation": Check(cancellation),
    "GPU inputs": Check(gpu_inputs, needs_gpu=True),
    "sequences": Check(sequences),
    "overlapped convolutions": Check(overlapped_convolutions, needs_gpu=True),
}

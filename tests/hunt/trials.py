"""One random graph, served to concurrent callers, against ONNX Runtime's answer to each alone."""

import asyncio
from contextlib import ExitStack
from typing import NamedTuple
from unittest import mock

import numpy as np
import onnx
from onnx_ir import from_proto, to_proto
from onnx_ir.passes.common import RemoveUnusedNodesPass

import asynctrt
from asynctrt.model import independence, padding
from tests.hunt.drafts import WIDTH, Draft, session
from tests.hunt.layers import LAYERS

MOST_ROWS, LONGEST = 6, 24
_TOLERANCE = {"cpu": 1e-4, "cuda": 5e-3}  # TensorRT multiplies float32 as TF32.
_NUDGE = {"cpu": 1e-6, "cuda": 1e-3}
_CRASH_WHEN_EMPTY = b"Scan", b"Einsum", b"GRU", b"LSTM", b"RNN", b"STFT", b"DFT"  # In ONNX Runtime.
_TIMES_ITS_SENSITIVITY = 8


class Outcome(NamedTuple):
    seed: int
    opened: bool = False
    merged: bool = False
    padded: bool = False
    compared: int = 0
    wrong: str = ""
    refused_as_wrong: bool = False
    """Whether the check against ONNX Runtime refused an engine."""
    fell_back: bool = False


def graph(seed):
    draft = Draft(seed)
    for _ in range(draft.between(1, 4)):
        any(draft.add(draft.pick(*LAYERS)) for _ in range(20))
    model = from_proto(onnx.load_from_string(draft.finished()))
    return to_proto(RemoveUnusedNodesPass()(model).model).SerializeToString()


def requests(seed):
    """Several of each length, so that they can merge unpadded too. Some have too many rows."""
    random = np.random.default_rng(seed)
    for length in [0, 1, 2, *random.integers(3, LONGEST + 1, 4)]:
        for rows in (1, 1, 2, random.choice([0, 1, 3, 2 * MOST_ROWS + 1])):
            scale, centre = [(1, 0), (1, 0), (1, 0), (100, 0), (1, -3e4), (0, 0)][
                random.integers(6)
            ]
            x = random.normal(centre, scale, (rows, length, WIDTH)).astype(np.float32)
            mask = random.random((rows, length)) < random.choice([1, 1, 0.7, 0])
            yield {"x": x, "mask": mask.astype(np.int64)}


def trial(seed, device="cpu", on_serving=lambda: None, **options):
    model = graph(seed)
    try:
        reference, optimised, sent = session(model), session(model, optimises=True), []
    except Exception:  # ONNX Runtime's errors have no class in common.
        return Outcome(seed)
    is_frail = any(name in model for name in _CRASH_WHEN_EMPTY)
    for request in (own for own in requests(seed) if own["x"].size or not is_frail):
        # ONNX Runtime's optimiser has faults of its own, and then there is no right answer.
        wanted, again = (_alone(own, request) for own in (reference, optimised))
        if wanted is None or again is None or wanted.shape != again.shape:
            continue
        if np.isfinite(wanted).all() and np.allclose(wanted, again, 1e-4, 1e-4):
            sent.append((request, wanted))
    if not (lengths := [request["x"].shape[1] for request, _ in sent]):
        return Outcome(seed)
    options |= {"device": device, "axes": {"t": (min(lengths), max(LONGEST, *lengths))}}
    on_serving()
    for ranges in (options.pop("axes"), None):  # The model may not run at an end of that range.
        try:
            pool, answers = asyncio.run(_served(model, sent, options | {"axes": ranges}))
            break
        except asynctrt.ModelError as error:
            if ranges is None:
                return Outcome(seed, wrong=f"it does not open: {error}")
    outcome = Outcome(seed, True, bool(pool.batching), bool(pool.buckets))
    reasons = [stage.reason for stage in pool.stages if stage.device != pool.device]
    outcome = outcome._replace(
        fell_back=bool(reasons), refused_as_wrong=any("gets it wrong" in own for own in reasons)
    )
    for (request, wanted), found in zip(sent, answers, strict=True):
        rows, length, _ = request["x"].shape
        if isinstance(found, asynctrt.InputError) and not (0 < rows <= pool.max_batch and length):
            continue
        outcome = outcome._replace(compared=outcome.compared + 1)
        if difference := _difference(reference, request, wanted, found, device):
            return outcome._replace(wrong=f"{rows} rows of length {length}: {difference}")
    return outcome


async def _served(model, sent, options):
    """On the CPU no samples are run at open, so that the graph's verdicts alone must be right."""
    with ExitStack() as stack:
        if options["device"] == "cpu":
            stack.enter_context(mock.patch.object(independence, "_check_samples"))
            stack.enter_context(mock.patch.object(padding, "find_change", return_value=""))
        async with asynctrt.open_pool(model, max_batch=MOST_ROWS, streams=1, **options) as pool:
            return pool, await asyncio.gather(
                *(pool.infer(x) for x, _ in sent), return_exceptions=True
            )


def _alone(reference, request):
    try:
        return reference.run(None, request)[0]
    except Exception:  # ONNX Runtime's errors have no class in common.
        return None


def _difference(reference, request, wanted, found, device):
    """A graph that ranks or rounds may answer otherwise for a rounding error in its input."""
    if isinstance(found, Exception):
        return repr(found)
    if (found := found["y"]).shape != wanted.shape:
        return f"shape {found.shape}, not {wanted.shape}"
    allowed = _TOLERANCE[device] * max(np.abs(wanted).max(initial=0), 1)
    if (error := np.abs(found - wanted).max(initial=0)) <= allowed:
        return ""
    random, x = np.random.default_rng(0), request["x"]
    for _ in range(16):
        nudged = x + (np.abs(x) + 1) * random.normal(0, _NUDGE[device], x.shape).astype(x.dtype)
        moved = np.abs(reference.run(None, request | {"x": nudged})[0] - wanted).max()
        if error <= _TIMES_ITS_SENSITIVITY * moved:
            return ""
    return f"off by {error:.3g}, where values reach {np.abs(wanted).max():.3g}"

"""ONNX's own tests of its operators, each through a pool.

`python -m tests.hunt.backend_suite DEVICE COUNT [PROCESSES]` takes a seeded sample of the cases
that ONNX Runtime passes.
"""

import logging
import multiprocessing
import random
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np

import asynctrt
from asynctrt.backends.cpu import new_session, session_settings

_TF32 = 2e-3  # Of the largest value. The suite's own tolerance is for float32's products.
_PRODUCTS = b"Conv", b"MatMul", b"Gemm", b"Einsum", b"Attention", b"LSTM", b"GRU", b"RNN"


def cases():
    from onnx.backend.test.case import node

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = sorted(node.collect_testcases(), key=lambda case: case.name)
    random.Random(0).shuffle(found)
    for case in found:
        inputs, wanted = case.data_sets[0]
        feed = {
            v.name: np.asarray(x) if isinstance(x, np.generic) else x
            for v, x in zip(case.model.graph.input, inputs, strict=False)
        }
        model = case.model.SerializeToString()
        try:
            if agrees(
                new_session(model, session_settings()).run(None, feed), wanted, case.rtol, case.atol
            ):
                yield case.name, model, feed, wanted, case.rtol, case.atol
        except Exception:  # ONNX Runtime's errors have no class in common.
            continue


def agrees(found, wanted, rtol, atol, share=0):
    if isinstance(wanted, list | tuple):
        return len(found) == len(wanted) and all(
            agrees(a, b, rtol, atol, share) for a, b in zip(found, wanted, strict=True)
        )
    if wanted is None or (wanted := np.asarray(wanted)).dtype.kind != "f":
        return np.array_equal(found, wanted)
    atol += share * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return found.shape == wanted.shape and np.allclose(found, wanted, rtol, atol, equal_nan=True)


def outcome(device, name, model, feed, wanted, rtol, atol):
    """Where it ran, or else what went wrong."""
    logging.disable(logging.WARNING)
    share = _TF32 * (device != "cpu" and any(word in model for word in _PRODUCTS))
    try:
        with asynctrt.open_blocking(model, device=device, cache=False, streams=1) as pool:
            found = list(pool.infer(feed).values())
    except Exception as error:
        return f"failed: {error!r}"
    if not agrees(found, wanted, rtol, atol, share):
        return f"failed: it gave {found}, not {wanted}"
    return " and ".join(sorted({stage.runtime for stage in pool.stages}))


def _outcomes(device, chosen):
    """A case that ends its process fails alone."""
    found, worker = [], None
    for case in chosen:
        worker = worker or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            found.append(worker.submit(outcome, device, *case).result())
        except BrokenProcessPool:
            found, worker = [*found, "failed: the process ended"], None
        if found[-1].startswith("failed"):
            print(case[0], " ".join(found[-1].split())[:500], flush=True)
    return found


if __name__ == "__main__":
    device, count, processes = sys.argv[1], *map(int, [*sys.argv[2:], 1][:2])
    chosen = [case for case, _ in zip(cases(), range(count), strict=False)]
    with ThreadPoolExecutor(processes) as threads:
        shares = threads.map(
            _outcomes, [device] * processes, [chosen[n::processes] for n in range(processes)]
        )
        totals = Counter(own.partition(":")[0] for share in shares for own in share)
    print(dict(totals))
    sys.exit(totals["failed"] > 0)

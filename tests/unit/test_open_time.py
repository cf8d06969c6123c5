"""Opening a model takes work in proportion to its graph. Calls are counted, as time is noisy."""

import sys
import threading

import numpy as np
import pytest

import asynctrt
from tests import models


def encoder(layers, shape):
    """Each layer has a table, masked attention, a reshape and a residual."""
    body = (
        "h0 = Gather(table, ids) off = Sub(mask, unit) far = Mul(off, big) b = Unsqueeze(far, one) "
    )
    for n in range(layers):
        body += (
            f"e{n} = Gather(table, ids) q{n} = MatMul(h{n}, w) "
            f"k{n} = Transpose<perm = [0, 2, 1]>(e{n}) "
            f"s{n} = MatMul(q{n}, k{n}) m{n} = Add(s{n}, b) p{n} = Softmax(m{n}) "
            f"a{n} = MatMul(p{n}, h{n}) r{n} = Reshape(a{n}, form) h{n + 1} = Add(r{n}, h{n}) "
        )
    return models.model(
        f"(int64[{shape}] ids, float[{shape}] mask) => (float[{shape}, 4] h{layers})",
        body,
        table=np.full((9, 4), 1e-9, "f4"),
        w=np.eye(4, dtype="f4") / 100,
        unit=np.float32(1),
        big=np.float32(1e9),
        one=np.int64([1]),
        form=np.int64([1 if shape[0] == "1" else 0, -1, 4]),
    )


def calls_in_opening(model):
    calls = [0]

    def count(frame, event, argument):
        calls[0] += event in ("call", "c_call")

    earlier = sys.getprofile()
    threading.setprofile(count)
    try:
        with asynctrt.open_blocking(model, device="cpu", axes={"t": (1, 32)}, max_batch=4) as pool:
            assert pool.max_batch == 4
    finally:
        threading.setprofile(earlier)
    return calls[0]


@pytest.mark.parametrize("shape", ["n, t", "1, t"], ids=["free rows", "rows to free"])
def test_ten_times_the_nodes_take_at_most_ten_times_the_calls(shape):
    calls_in_opening(encoder(1, shape))  # It imports what is needed.
    small, large = (calls_in_opening(encoder(layers, shape)) for layers in (2, 20))
    assert 3 * small < large <= 10 * small

"""Asking for some outputs only, and keeping them on the device."""

import itertools

import numpy as np
import pytest

from asynctrt import InputError, Tensor
from tests import models
from tests.foreign import copied_bytes, on_gpu, values
from tests.models import THREE, D, rows
from tests.pool.conftest import ON_A_GPU

pytestmark = pytest.mark.anyio

ASYNCIO = pytest.mark.parametrize("anyio_backend", ["asyncio"])
CHOICES = [
    ({}, "negative doubled twice"),
    ({"on_device": True}, "NEGATIVE DOUBLED TWICE"),
    ({"outputs": "doubled"}, "doubled"),
    ({"outputs": ["twice", "negative"], "on_device": {"twice"}}, "negative TWICE"),
    ({"outputs": ("twice",), "on_device": True}, "TWICE"),
]


def assert_three(outputs, x, wanted, device):
    """`wanted` has the names in order, in capitals for those that should be tensors."""
    expected = {"negative": -x, "doubled": 2 * x, "twice": np.hstack([x, x])}
    assert list(outputs) == wanted.lower().split()
    for name in wanted.split():
        found = outputs[name.lower()]
        if name.isupper():
            assert (found.device, found.contiguous) == (device, True)
            found = values(found)
        assert type(found) is np.ndarray
        np.testing.assert_array_equal(found, expected[name.lower()], strict=True)


@pytest.mark.parametrize("options", [{}, {"graphs": False}, {"batching": False}], ids=str)
async def test_each_caller_gets_what_it_asked_for_and_keeps_it(open_pool, options):
    sizes = (1, 2, 8, 3) if "batching" in options else (1, 2, 21, 1)
    cases = [(rows(v, sizes[v % 4]), *CHOICES[v % 5]) for v in range(40)]
    async with open_pool(THREE, streams=2, **options) as pool:
        requests = [pool.submit(x, **choice) for x, choice, _ in cases]
        answers = [await request.result() for request in requests]
    for outputs, (x, _, wanted) in zip(answers, cases, strict=True):
        assert_three(outputs, x, wanted, pool.device)


async def test_map_takes_the_same_choices(open_pool):
    choice, wanted = CHOICES[3]
    async with open_pool(THREE) as pool, pool.map(map(rows, range(20)), **choice) as results:
        answers = [outputs async for outputs in results]
    for value, outputs in zip(range(20), answers, strict=True):
        assert_three(outputs, rows(value), wanted, pool.device)


@ASYNCIO
@ON_A_GPU
async def test_only_what_was_asked_for_is_downloaded(open_pool):
    async with open_pool(THREE, streams=1) as pool:
        with copied_bytes() as copied:
            requests = [pool.submit(rows(0), **choice) for choice, _ in CHOICES[1:]]
            for request in requests:
                await request.result()
    assert (copied["HtoD"], copied["DtoH"]) == (4 * 16, 2 * 16)


@ASYNCIO
@ON_A_GPU
async def test_two_pools_chain_with_nothing_through_the_host(open_pool):
    inputs = [on_gpu(rows(value, 1 + value % 11)) for value in range(30)]
    async with open_pool(D) as first, open_pool(D, max_batch=4) as second:
        with copied_bytes() as copied:
            async with first.map(inputs, on_device=True) as between:
                requests = [second.submit(o["y"], on_device=True) async for o in between]
            answers = [await request.result() for request in requests]
    assert copied["HtoD"] == copied["DtoH"] == 0
    for tensor, outputs in zip(inputs, answers, strict=True):
        np.testing.assert_array_equal(values(outputs["y"]), 4 * values(tensor) + 3)


@ASYNCIO
async def test_held_outputs_block_no_slot_and_share_no_memory(open_pool):
    async with open_pool(D, streams=1, max_batch=2) as pool:
        held = [(await pool.infer(rows(value), on_device=True))["y"] for value in range(50)]
        assert isinstance(held[0], Tensor)
        assert (await pool.infer(held[0]))["y"].tolist() == (4 * rows(0) + 3).tolist()
    assert all(b - a >= 16 for a, b in itertools.pairwise(sorted(t.address for t in held)))
    assert [values(t).tolist() for t in held] == [(2 * rows(v) + 1).tolist() for v in range(50)]


@ASYNCIO
async def test_a_scalar_output_stays_too(open_pool):
    total = models.rowwise("y = ReduceSum<keepdims = 0>(x)", "float")
    async with open_pool(total) as pool:
        (y,) = (await pool.infer(rows(0, 2), on_device=True)).values()
    assert (y.shape, values(y)) == ((), 28)


@ASYNCIO
@pytest.mark.parametrize("target", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"outputs": ["y"]}, r"no output 'y'.*\['negative', 'doubled', 'twice'\]"),
        ({"on_device": "cuda"}, "no output 'cuda'"),
        ({"outputs": []}, "names nothing"),
        ({"outputs": [0]}, "must be the names"),
        ({"on_device": 1}, "must be the names"),
        ({"outputs": "twice", "on_device": ["doubled"]}, "leaves out"),
    ],
)
async def test_a_bad_choice_is_refused_before_queueing(open_pool, choice, message):
    async with open_pool(THREE) as pool:
        for call in (pool.submit, pool.map):
            with pytest.raises(InputError, match=message):
                call(rows(0), **choice)
        assert pool.statistics().requests == 0

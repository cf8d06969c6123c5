"""Ids outside a model's tables. ONNX Runtime refuses them, and TensorRT would answer."""

import anyio
import numpy as np
import onnx
import pytest

from asynctrt import Buckets, InputError, State, Tensor
from asynctrt.graph import ir_model
from asynctrt.graph.analysis.bounds import find_bounds
from tests import models
from tests.foreign import off_the_loop
from tests.pool.checks import assert_as_alone
from tests.pool.conftest import ON_A_GPU

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

TABLE, SMALL = (np.arange(size * 2, dtype="f4").reshape(size, 2) for size in (50, 5))
CONSTANTS = {"table": TABLE, "small": SMALL, "three": np.int64(3), "flat": np.int64([-1])}
CONSTANTS |= {name: np.int64([n]) for n, name in enumerate(["zero", "one", "two"])}
EMBEDDING = models.model(
    "(int64[n, t] x) => (float[n, t, 2] y)", "y = Gather(table, x)", table=TABLE
)
RANGE = {"axes": {"t": (1, 8)}}


def graph(body, inputs="int64[n, 3] x"):
    return models.model(f"({inputs}) => (float[] y)", body, **CONSTANTS)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Gather(table, x)", [(-50, 49)]),
        ("y = Gather<axis = -1>(table, x)", [(-2, 1)]),
        ("a = Gather(table, x) b = Gather(small, x) y = Add(a, b)", [(-5, 4)]),
        ("a = Reshape(x, flat) b = Cast<to = 6>(a) y = Gather(table, b)", [(-50, 49)]),
        ("a = Add(three, x) y = Gather(table, a)", [(-53, 46)]),
        ("a = Sub(x, three) y = Gather(table, a)", [(-47, 52)]),
        ("a = Concat<axis = 1>(x, x) t = Identity(small) y = Gather(t, a)", [(-5, 4)]),
        ("a = Gather<axis = 1>(x, flat) y = Gather(small, a)", [(-5, 4, 1, 2, 3)]),
        ("a = Slice(x, zero, two, one) y = Gather(small, a)", [(-5, 4, 1, 0, 2)]),
        (
            "a, b = Split<axis = 1, num_outputs = 2>(x) c = Gather(table, a) "
            "d = Gather(small, b) y = Add(c, d)",
            [(-50, 49, 1, 0, 2), (-5, 4, 1, 2, 3)],
        ),
        ("a = Mod(x, three) y = Gather(small, a)", []),
        ("a = Sub(three, x) y = Gather(small, a)", []),
        ("a = Cast<to = 2>(x) b = Cast<to = 7>(a) y = Gather(table, b)", []),
        ("a = Slice(x, zero, one, zero) y = Gather(small, a)", []),
        ("unused = Gather(small, x) y = Cast<to = 1>(x)", []),
    ],
)
def test_the_bounds_that_a_graph_sets(anyio_backend, body, expected):
    found = find_bounds(ir_model.read(onnx.load_from_string(graph(body))).graph)
    assert [bound[1 : 3 if bound.axis is None else 6] for bound in found] == expected


async def outcomes(pool, requests):
    found = []
    for request in [pool.submit(inputs) for inputs in requests]:
        try:
            found.append(await request.result())
        except InputError as error:
            found.append(str(error))
    return found


@pytest.mark.parametrize("bad", [50, -51, 2**32 + 1])
async def test_a_bad_id_fails_its_own_request_alone(open_pool, target, bad):
    given = [[[49, -50]], [[0, bad]], [[1, 2], [3, 4]], [[5]], [[1, 2]] * 12 + [[bad, 0]]]
    given = [{"x": np.int64(ids)} for ids in given]
    async with open_pool(EMBEDDING, streams=1, **RANGE) as pool:
        found = await outcomes(pool, given)
    assert [isinstance(outcome, str) for outcome in found] == [False, True, False, False, True]
    assert target == "cpu" or f"input 'x': the value {bad} is outside -50..49" in found[1]
    await assert_as_alone(EMBEDDING, given[:1] + given[2:4], found[:1] + found[2:4])


@ON_A_GPU
@pytest.mark.parametrize("options", [{}, {"batching": False}, {"graphs": False}], ids=str)
async def test_ids_on_the_gpu_and_an_engines_are_checked_too(open_pool, options):
    engine = await anyio.to_thread.run_sync(lambda: models.engine(EMBEDDING, 8, **RANGE))
    arrays = [np.int64([[n, 7, 0]]) for n in (3, 50, 4, 51)]
    given = [off_the_loop(Tensor.from_numpy(x).to, "cuda") for x in arrays[:2]] + arrays[2:]
    async with open_pool(engine, streams=1, **options) as pool:
        found = await outcomes(pool, given)
    assert ["value 50" in found[1], "value 51" in found[3]] == [True, True]
    await assert_as_alone(EMBEDDING, [{"x": x} for x in arrays[::2]], found[::2])


@ON_A_GPU
@pytest.mark.parametrize("is_large", [False, True])
async def test_a_maps_items_are_checked(open_pool, tune, is_large):
    tune(smallest_pinned_item=0, **{"share": 1} if is_large else {})
    async with open_pool(EMBEDDING, streams=1, buckets=False, **RANGE) as pool:
        items = (np.int64([[n, 0]]) for n in range(45, 55))
        async with pool.map(items, return_exceptions=True) as results:
            found = [isinstance(outcome, InputError) async for outcome in results]
        with pytest.raises(InputError, match="value 50"):
            await pool.infer([[50]])
    assert found == [False] * 5 + [True] * 5


async def test_each_column_has_its_own_table(open_pool):
    model = models.model(
        "(int32[n, 2] x) => (float[n, 1, 2] y)",
        "a, b = Split<axis = 1, num_outputs = 2>(x) c = Gather(table, a) d = Gather(small, b) "
        "y = Add(c, d)",
        table=TABLE,
        small=SMALL,
    )
    async with open_pool(model, streams=1) as pool:
        good, bad = await outcomes(pool, [np.int32([[49, 4]]), np.int32([[4, 5]])])
    assert (good["y"].tolist(), type(bad)) == ([[[106, 108]]], str)


@ON_A_GPU
async def test_the_users_own_padding_is_not_held_against_a_request(open_pool):
    model = models.model(
        "(int64[n, t] x) => (float[n, t, 2] y)",
        "a = Sub(x, ten) y = Gather(small, a)",
        small=SMALL,
        ten=np.int64(10),
    )
    buckets = Buckets([4], {"x": 14}, trim={"y": 1}, exact=False)
    async with open_pool(model, streams=1, buckets=buckets, batching=True) as pool:
        good, bad = await outcomes(pool, [[[11]], [[15, 10]]])
    assert (good["y"].tolist(), "value 15 is outside 5..14" in bad) == ([[[2, 3]]], True)


async def test_a_step_with_a_bad_id_does_not_happen(open_pool):
    model = models.model(
        "(int64[n] x, float[n, 2] h) => (float[n, 2] y, float[n, 2] after)",
        "row = Gather(table, x) after = Add(h, row) y = Neg(after)",
        table=TABLE,
    )
    async with open_pool(model, state=State({"after": "h"})) as pool, pool.sequence() as sequence:
        await sequence.infer([1])
        with pytest.raises(InputError):
            await sequence.infer([50])
        assert (await sequence.infer([2]))["y"].tolist() == [[-6, -8]]


async def test_a_sequence_ends_with_its_table_of_positions(open_pool):
    model = models.model(
        "(float[n, 1, 2] x, float[n, old, 2] past, int64[n, 1] at) "
        "=> (float[n, 1, 2] y, float[n, all, 2] present)",
        "row = Gather(small, at) y = Add(x, row) present = Concat<axis = 1>(past, y)",
        small=SMALL,
    )
    state, x = State({"present": "past"}, positions="at"), np.zeros((1, 1, 2), "f4")
    opening = open_pool(model, state=state, axes={"old": (0, 8)}, streams=1)
    async with opening as pool, pool.sequence() as sequence:
        assert [(await sequence.infer(x))["y"][0, 0, 0] for _ in SMALL] == [0, 2, 4, 6, 8]
        with pytest.raises(InputError, match="state has length 5"):
            await sequence.infer(x)

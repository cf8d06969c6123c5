"""Padding an axis to a few lengths."""

import numpy as np
import pytest

from asynctrt import Buckets, InputError, ModelError
from tests import models
from tests.foreign import on_gpu, values
from tests.models import rows

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

# Each output is right only if the pads are 0 and 1: the product's factors must end up neutral.
TEXT = models.model(
    "(float[n, t] a, float[n, t] b) => (float[n, t] both, float[n, 1] total, float[n, 1] product)",
    "both = Add(a, b) total = ReduceSum(a, axes) product = ReduceProd(b, axes)",
    axes=np.int64([1]),
)
BUCKETS = Buckets([4, 8], {"a": 0, "b": 1})


def request(value, count, length):
    return {"a": rows(value, count, length), "b": np.full((count, length), 2, np.float32)}


def assert_answer(outputs, inputs):
    a, b = inputs["a"], inputs["b"]
    expected = {"both": a + b, "total": a.sum(1)[:, None], "product": b.prod(1)[:, None]}
    for name, found in outputs.items():
        found = found if isinstance(found, np.ndarray) else values(found)
        np.testing.assert_array_equal(found, expected[name], strict=True)


async def test_mixed_lengths_share_batches_and_graphs(open_pool):
    cases = [request(value, 1, 1 + value % 8) for value in range(32)]
    async with open_pool(TEXT, buckets=BUCKETS, streams=1) as pool:
        assert (pool.inputs["a"].min_shape, pool.inputs["a"].max_shape) == ((1, 4), (8, 8))
        requests = [pool.submit(inputs) for inputs in cases]
        for pending, inputs in zip(requests, cases, strict=True):
            assert_answer(await pending.result(), inputs)
        counts = pool.statistics()
        assert (counts.batches, counts.graph_batches) == (4, 4 if pool.graphs else 0)


@pytest.mark.parametrize("width", [2, 300])
async def test_padded_rows_beside_an_input_that_is_not_padded(open_pool, width):
    model = models.model(
        f"(float[n, t, {width}] a, float[n, 1, 1] b) => (float[n, t, {width}] y, float[n, 1, 1] s)",
        "y = Add(a, b) s = ReduceSum(a, axes)",
        axes=np.int64([1, 2]),
    )
    cases = [(np.full((1, 1 + n % 4, width), n, np.float32), rows(n, 1, 1)[None]) for n in range(7)]
    async with open_pool(model, buckets=Buckets([4, 8], {"a": 0}), streams=1) as pool:
        requests = [pool.submit({"a": a, "b": b}) for a, b in cases]
        for pending, (a, b) in zip(requests, cases, strict=True):
            outputs = await pending.result()
            np.testing.assert_array_equal(outputs["y"], a + b, strict=True)
            assert outputs["s"].item() == a.sum()
        assert pool.statistics().batches == 1


@pytest.mark.parametrize("batching", [True, False])
async def test_split_requests_gpu_inputs_and_kept_outputs(open_pool, batching):
    cases = [request(v, (1, 3, 11 if batching else 2)[v % 3], 1 + v % 8) for v in range(24)]
    async with open_pool(TEXT, buckets=BUCKETS, batching=batching, streams=2) as pool:
        given = [
            inputs | {"b": on_gpu(inputs["b"], pool.device)} if index % 2 else inputs
            for index, inputs in enumerate(cases)
        ]
        requests = [pool.submit(x, on_device=index % 5 < 2) for index, x in enumerate(given)]
        for pending, inputs in zip(requests, cases, strict=True):
            assert_answer(await pending.result(), inputs)


async def test_an_output_is_trimmed_on_every_axis_that_follows(open_pool):
    outer = models.model(
        "(float[n, t, 1] x) => (float[n, t, t] y)",
        "turned = Transpose<perm = [0, 2, 1]>(x) y = Add(x, turned)",
    )
    x = rows(0, 1, 3)[..., None]
    async with open_pool(outer, buckets=Buckets([2, 5], {"x": 9}), streams=1) as pool:
        np.testing.assert_array_equal((await pool.infer(x))["y"], x + x.transpose(0, 2, 1))


@pytest.mark.parametrize("target", ["cpu"], indirect=True)
async def test_a_fixed_length_is_one_bucket_and_must_be_told_what_to_trim(open_pool):
    with pytest.raises(ModelError, match=r"one length only.*trim="):
        async with open_pool(models.D, buckets=Buckets([4], {"x": 0})):
            pass
    for trim, y in (({"y": 1}, [3, 3]), ({}, [3, 3, 1, 1])):
        async with open_pool(models.D, buckets=Buckets([4], {"x": 0}, trim=trim)) as pool:
            assert (await pool.infer([[1, 1]]))["y"].tolist() == [y]


@pytest.mark.parametrize("target", ["cpu"], indirect=True)
async def test_a_request_that_no_bucket_takes(open_pool):
    async with open_pool(TEXT, buckets=BUCKETS) as pool:
        for inputs, message in (
            (request(0, 1, 9), r"'a': the length 9.*1\.\.8"),
            (request(0, 1, 0), "the length 0"),
            (request(0, 1, 2) | {"b": rows(0, 1, 3)}, "disagree.*'a': 2, 'b': 3"),
            ({"a": [1], "b": [1]}, "add the batch axis"),
        ):
            with pytest.raises(InputError, match=message):
                pool.submit(inputs)


SQUARED = models.model(
    "(float[n, t] a) => (float[n, u] y)",
    "shape = Shape(a) times = Max(shape, one) "
    "copies = Where(second, times, one) y = Tile(a, copies)",
    one=np.int64(1),
    second=np.array([False, True]),
)
WIDE = dict.fromkeys("ab", ((1, 1), (8, 6)))


@pytest.mark.parametrize("target", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (TEXT, {"buckets": [4, 8]}, "must be like Buckets"),
        (TEXT, {"buckets": Buckets([], {"a": 0})}, "must be like"),
        (TEXT, {"buckets": Buckets([4], {"a": 0}, axis=0)}, "after the first"),
        (TEXT, {"buckets": Buckets([4], {"c": 0})}, "names 'c'"),
        (TEXT, {"buckets": Buckets([4], {"a": 0}, axis=2)}, "'a' lacks"),
        (TEXT, {"buckets": Buckets([4, 8], {"a": 1e99, "b": 1})}, "cannot pad input 'a'"),
        (TEXT, {"buckets": BUCKETS, "shapes": WIDE}, "length 8 fits no profile"),
        (TEXT, {"buckets": Buckets([2, 4], {"a": 0}), "shapes": WIDE}, "every input that shares"),
        (TEXT, {"buckets": Buckets([4], BUCKETS.pad, trim={"z": 1})}, "names 'z'"),
        (TEXT, {"buckets": Buckets([4], BUCKETS.pad, trim={"both": 2})}, "but it has 2"),
        (TEXT, {"buckets": Buckets([[4], [8]], BUCKETS.pad)}, "lengths for 2 axes, but pads 1"),
        (TEXT, {"buckets": Buckets([4], BUCKETS.pad, exact=0)}, "must be like"),
        (models.D, {"buckets": Buckets(exact=False)}, "no free axis"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_buckets_that_cannot_work(open_pool, model, options, message):
    with pytest.raises((InputError, ModelError), match=message):
        async with open_pool(model, **options):
            pass


@pytest.mark.parametrize("target", ["cpu"], indirect=True)
@pytest.mark.parametrize("by_graph", [True, False])
async def test_an_output_of_any_length_is_cut_back(open_pool, by_graph, request):
    if not by_graph:
        request.getfixturevalue("no_graph")
    options = {"buckets": Buckets([2, 4, 8], {"a": 0}, exact=False), "axes": {"t": (1, 8)}}
    async with open_pool(SQUARED, **options) as pool:
        for length in range(1, 9):
            assert (await pool.infer(np.ones((1, length), "f")))["y"].shape == (1, length**2)

"""Graphs that seem safe at a few sizes, or on ordinary values, and are not."""

import numpy as np
import onnx
import pytest

import asynctrt
from asynctrt import Buckets, InputError
from tests import models
from tests.pool.checks import answers, assert_as_alone

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

RANDOM = np.random.default_rng(0)
INDEXES = {name: np.int64([n]) for name, n in {"first": 0, "second": 1, "last": -1}.items()}


def noise(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


async def served(open_pool, model, given, **options):
    async with open_pool(model, streams=1, **options) as pool:
        await assert_as_alone(model, given, await answers(pool, given))
    return pool


@pytest.mark.parametrize("by_graph", [True, False])
@pytest.mark.parametrize(("kernel", "stride", "pad"), [(400, 160, 200), (400, 160, 0), (9, 7, 2)])
async def test_frames_are_counted_right(open_pool, kernel, stride, pad, by_graph, request):
    model = models.model(
        "(float[n, 1, t] x) => (float[n, 1, frames] y)",
        f"y = Conv<strides = [{stride}], pads = [{pad}, {pad}]>(x, k)",
        k=np.eye(1, kernel, kernel // 2, np.float32)[None],
    )
    given = [{"x": np.round(noise(1, 1, n))} for n in (400, 559, 560, 1111, 9000, 15_999)]
    options = {"axes": {"t": (400, 16_000)}, "max_batch": 2}
    if not by_graph:
        request.getfixturevalue("no_graph")
        options["buckets"] = Buckets([8000, 16_000], {"x": 0}, axis=2)
    assert (await served(open_pool, model, given, **options)).buckets


@pytest.mark.parametrize("target", ["cpu"], indirect=True)
async def test_a_squeeze_with_no_axes_is_not_merged_where_a_length_may_be_one(open_pool):
    model = models.model(
        "(float[n, t, 1] x) => (float[n, t, 1] y)",
        "s = Shape(x) a = Squeeze(x) b = Softmax(a) y = Reshape(b, s)",
    )
    given = [{"x": noise(2, 1, 1)} for _ in range(16)]
    assert not (await served(open_pool, model, given, axes={"t": (1, 64)})).batching


LAGGED = models.model(
    "(float[n, 4] x) => (float[m, 4] y)",
    "p = Pad(x, before) late = Slice(p, first, lag, first) y = Sub(x, late)",
    before=np.int64([365, 0, 0, 0]),
    lag=np.int64([-365]),
    first=np.int64([0]),
)
HEAD = models.model(
    "(float[n, 4] x) => (float[m, 4] y)",
    "y = Slice(x, first, end, first)",
    end=np.int64([200]),
    first=np.int64([0]),
)


@pytest.mark.parametrize("target", ["cpu"], indirect=True)
@pytest.mark.parametrize("model", [LAGGED, HEAD], ids=["lagged", "head"])
async def test_a_request_is_not_split_unless_that_holds_for_any_rows(open_pool, model):
    async with open_pool(model) as pool:
        assert pool.batching or model is LAGGED
        with pytest.raises(InputError, match=r"\(1000, 4\) is outside"):
            await pool.infer(noise(1000, 4))


@pytest.mark.parametrize("model", [LAGGED, HEAD], ids=["lagged", "head"])
def test_a_session_widens_instead(model, anyio_backend):
    with asynctrt.InferenceSession(model, providers=["CPUExecutionProvider"]) as session:
        for rows in (3, 500, 1000):
            (wanted,) = models.alone(model, [feed := {"x": noise(rows, 4)}])
            np.testing.assert_array_equal(session.run(None, feed)[0], wanted["y"])


@pytest.mark.parametrize("opset", [11, 19])
@pytest.mark.parametrize("kind", ["float", "int64"])
async def test_scores_cannot_outweigh_the_mask_on_the_padding(open_pool, kind, opset):
    proto = onnx.load_from_string(
        models.model(
            f"(float[n, t] x, {kind}[n, t] mask) => (float[n, t] y)",
            "f = Cast<to = 1>(mask) off = Sub(unit, f) b = Mul(off, low) s = Add(x, b) "
            "y = Softmax(s)",
            unit=np.float32(1),
            low=np.float32(-1e4),
        )
    )
    proto.opset_import[0].version = opset
    scores = [[-30_000, -30_001, -30_002], [-30_000, 0], [5, 6, 7, 8]]
    masks = [[1, 1, 1], [1, 0], [0, 0, 0, 0]]
    given = [
        {"x": np.float32([x]), "mask": np.array([mask], "f" if kind == "float" else kind)}
        for x, mask in zip(scores, masks, strict=True)
    ]
    assert (await served(open_pool, proto.SerializeToString(), given, axes={"t": (1, 64)})).buckets


async def test_a_scatter_at_the_end_of_an_axis_is_not_padded(open_pool):
    model = models.model(
        "(float[n, t] x) => (float[n, t] y)",
        "a = Slice(x, first, second, second) s = Shape(a) places = Expand(last, s) "
        "y = ScatterElements<axis = 1>(x, places, a)",
        **INDEXES,
    )
    pool = await served(open_pool, model, [{"x": noise(1, 5)}] * 3, axes={"t": (1, 64)})
    assert (bool(pool.batching), bool(pool.buckets)) == (True, False)


RESET = (
    "b (float[4] sum, float[4] row) => (float[4] next, float[4] out) { out = Add(sum, row) "
    "is = Equal(row, answer) next = Where(is, row, sum) }"
)
SHARING = {
    "a scan down the rows": f"e, y = Scan<num_scan_inputs = 1, body = {RESET}>(zeros, x)",
    "a pool's places": "u = Unsqueeze(x, second) m, p = MaxPool<kernel_shape = [1]>(u) "
    "f = Cast<to = 1>(p) y = Squeeze(f, second)",
    "a scatter down the rows": "s = Shape(x) p = Expand(first, s) y = ScatterElements(x, p, x)",
    "training": "y = Dropout(x, half, yes)",
}


@pytest.mark.parametrize("target", ["cpu"], indirect=True)
@pytest.mark.parametrize("name", SHARING)
async def test_the_graph_alone_keeps_these_from_merging(open_pool, name):
    constants = {"answer": np.float32(42), "zeros": np.zeros(4, "f"), "half": np.float32(0.5)}
    model = models.rowwise(SHARING[name], yes=np.True_, **constants, **INDEXES)
    async with open_pool(model) as pool:
        assert (bool(pool.batching), "node that makes" in pool.batching.reason) == (False, True)


async def test_the_border_of_a_convolved_constant_is_not_padded(open_pool):
    model = models.model(
        "(float[n, 1, t] x) => (float[n, 1, t] y)",
        "s = Shape(x) a = Expand(unit, s) b = Conv<pads = [1, 1]>(a, k) y = Add(x, b)",
        unit=np.float32(1),
        k=np.ones((1, 1, 3), "f"),
    )
    pool = await served(open_pool, model, [{"x": noise(1, 1, 5)}], axes={"t": (1, 64)})
    assert "the Conv node" in pool.buckets.reason


async def test_a_freed_batch_axis_keeps_the_answer(open_pool):
    """TensorRT-RTX 1.4 gets this wrong once its batch axis is free."""
    model = models.model(
        "(float[1, 4, 6] x) => (float[1, 24] y)",
        "a = Reshape(x, heads) b = Transpose<perm = [0, 2, 1, 3]>(a) c = Softmax<axis = 2>(b) "
        "y = Reshape(c, flat)",
        heads=np.int64([1, 4, 2, 3]),
        flat=np.int64([1, 24]),
    )
    await served(open_pool, model, [{"x": noise(1, 4, 6)} for _ in range(9)])


async def test_each_bucket_of_a_resize_is_right(open_pool):
    """TensorRT-RTX 1.4 can use the shorter one's kernel for the longer."""
    model = models.model(
        "(float[n, 1, t] x) => (float[n, 1, u] y)", "y = Resize(x, , up)", up=np.float32([1, 1, 2])
    )
    given = [{"x": np.arange(n, dtype="f")[None, None]} for n in (3, 8, 15, 16)]
    buckets = Buckets([8, 16], pad={"x": 0}, axis=2, trim={"y": 2})
    assert (await served(open_pool, model, given, buckets=buckets)).buckets


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (19, "y = LogSoftmax(x)"),
        (13, "y = LogSoftmax<axis = 1>(x)"),
        (11, "y = LogSoftmax(x)"),
        (19, "a = ReduceLogSumExp(x, last) y = Add(x, a)"),
        (
            13,
            "a = ReduceLogSumExp<axes = [1], keepdims = 0>(x) b = Unsqueeze(a, last) y = Add(x, b)",
        ),
    ],
)
async def test_logarithms_of_scores_that_are_far_apart(open_pool, opset, body):
    proto = onnx.load_from_string(models.rowwise(body, last=np.int64([-1])))
    proto.opset_import[0].version = opset
    given = [{"x": np.float32([[0, 1, -500, 300], [-3e4, -3e4, -3e4, -3e4]])}]
    await served(open_pool, proto.SerializeToString(), given)


async def test_a_free_axis_is_tiled_at_any_length(open_pool):
    signature = "(float[n, t, 4] x) => (float[n, u, 8] y)"
    model = models.model(signature, "y = Tile(x, times)", times=np.int64([1, 2, 2]))
    given = [{"x": noise(2, length, 4)} for length in (0, 1, 2, 24)]
    await served(open_pool, model, given, axes={"t": (0, 24)})

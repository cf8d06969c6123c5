"""Kinds of export that should need no options beyond their ranges."""

import ast
import re

import anyio
import numpy as np
import onnx
import pytest

from asynctrt import InputError, ModelError
from asynctrt.graph.models import read
from asynctrt.options import Options
from asynctrt.planning.candidates import plans
from tests import models
from tests.models import rows, rowwise
from tests.pool.checks import answers, assert_as_alone

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]
ON_THE_CPU = pytest.mark.parametrize("target", ["cpu"], indirect=True)

COUNT = "shape = Shape<end = 1>(x) mean = ReduceMean(x, first) mixed = Sub(x, mean) "
FIRST = {"first": np.int64([0])}
HIDDEN = {
    "in large batches": rowwise(
        COUNT + "many = Greater(shape, k) y = Where(many, mixed, x)", k=np.int64(6), **FIRST
    ),
    "in one size of batch": rowwise(
        COUNT + "many = Equal(shape, k) y = If<then_branch = a () => (float[n, 4] z) "
        "{ z = Identity(mixed) }, else_branch = b () => (float[n, 4] z) { z = Identity(x) }>(many)",
        k=np.int64(7),
        **FIRST,
    ),
    "for huge values": rowwise(
        "top = ReduceMax(x) k = Max(top, huge) s = Div(huge, k) y = Mul(x, s)",
        huge=np.float32(1e30),
    ),
    "for infinite values": rowwise(
        "top = ReduceMax(x) none = Mul(top, zero) y = Add(x, none)", zero=np.float32(0)
    ),
}


@pytest.mark.parametrize("name", HIDDEN)
async def test_mixing_that_few_samples_would_show(open_pool, name):
    async with open_pool(HIDDEN[name], streams=1, graphs=False) as pool:
        assert not pool.batching
        assert re.search(r"at the \w+ node that makes '\w+'", pool.batching.reason)


@pytest.mark.usefixtures("no_graph")
async def test_samples_reach_the_largest_batch(open_pool):
    async with open_pool(HIDDEN["in large batches"], batching="declared", streams=1) as pool:
        assert "the size of the batch" in pool.batching.reason


@ON_THE_CPU
@pytest.mark.parametrize("before", ["e = Identity(found)", "e = com.microsoft.Gelu(found)"])
async def test_dynamic_quantisation_gives_each_its_own_answer(open_pool, before):
    table = np.random.default_rng(0).random((5000, 8), np.float32)
    table[:101, :2], table[4500] = (0, 1), table[4500] * 40
    model = onnx.load_from_string(
        models.model(
            "(int64[n] ids) => (float[n, 8] y)",
            f"found = Gather(table, ids) {before} q, s, z = DynamicQuantizeLinear(e) "
            "y = DequantizeLinear(q, s, z)",
            table=table,
        )
    )
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    model.graph.node[2].name = "quantise"
    given = [{"ids": np.array([n])} for n in (7, 4500)]
    async with open_pool(model.SerializeToString(), streams=1) as pool:
        assert "node 'quantise' (DynamicQuantizeLinear)" in pool.batching.reason
        await assert_as_alone(model.SerializeToString(), given, await answers(pool, given))


def decoder(total):
    """Attention over a cache of two layers."""
    caches = [f"past.{layer}" for layer in range(2)]
    inputs = ", ".join(f'float[batch, past, 4] "{name}"' for name in caches)
    body = (
        "wide = Unsqueeze(mask, one) off = Sub(wide, unit) bias = Mul(off, far) h0 = Identity(x) "
    )
    for n, name in enumerate(caches):
        body += (
            f'k{n} = Concat<axis = 1>("{name}", h{n}) t{n} = Transpose<perm = [0, 2, 1]>(k{n}) '
            f"s{n} = MatMul(h{n}, t{n}) m{n} = Add(s{n}, bias) p{n} = Softmax(m{n}) "
            f"h{n + 1} = MatMul(p{n}, k{n}) "
        )
    return models.model(
        f'(float[batch, length, 4] x, float[batch, "{total}"] mask, {inputs}) '
        "=> (float[batch, length, 4] h2, float[batch, all, 4] k1)",
        body,
        one=np.int64([1]),
        unit=np.float32(1),
        far=np.float32(1e9),
    )


@pytest.mark.parametrize("total", ["total", "past + length"])
async def test_one_error_gives_every_range_and_then_it_batches(open_pool, total):
    model = decoder(total)
    with pytest.raises(ModelError, match="like 3 more") as refusal:
        next(plans(read(model), Options.of()))  # As for `build`, which meets no request.
    axes = ast.literal_eval(re.search(r"axes=(\{.*\})", str(refusal.value))[1])
    assert axes == {"length": (1, 256), "past": (0, 256)} | (
        {"total": (1, 512)} if total == "total" else {}
    )
    random = np.random.default_rng(0)
    given = [
        {"x": random.random((1, 1, 4), np.float32), "mask": np.ones((1, past + 1), np.float32)}
        | {f"past.{layer}": random.random((1, past, 4), np.float32) for layer in range(2)}
        for past in (0, 3, 0, 3, 3)
    ]
    async with open_pool(model, axes=axes, streams=1, graphs=False) as pool:
        assert pool.batching, pool.batching
        assert not pool.buckets
        found = await answers(pool, given)
        assert pool.statistics().batches == 2
    await assert_as_alone(model, given, found)


async def test_like_named_axes_need_be_equal_only_where_the_graph_needs_it(open_pool):
    model = models.model(
        "(float[n, t] a, float[n, t] mask, float[n, t] b) => (float[n, 1] y)",
        "kept = Mul(a, mask) p = ReduceMean(kept, one) q = ReduceMean(b, one) y = Add(p, q)",
        one=np.int64([1]),
    )
    good = {"a": rows(0, 1, 2), "mask": rows(0, 1, 2), "b": rows(0, 1, 5)}
    async with open_pool(model, axes={"t": (1, 8)}, streams=1) as pool:
        assert pool.inputs["b"].axis_names == ("n", "t")
        assert (await pool.infer(good))["y"] == 2.5
        with pytest.raises(InputError, match="2 on axis 1 of 'a', 5 on axis 1 of 'mask'"):
            await pool.infer(good | {"mask": good["b"]})


async def test_so_too_on_the_first_axis(open_pool):
    model = models.model(
        "(float[n] a, float[n] b) => (float[n] y, float[n] z)", "y = Neg(a) z = Neg(b)"
    )
    async with open_pool(model, streams=1) as pool:
        found = await pool.infer({"a": [1, 2], "b": [1, 2, 3, 4, 5]})
        assert (found["y"].tolist(), found["z"].tolist()) == ([-1, -2], [-1, -2, -3, -4, -5])


async def test_an_input_of_unknown_rank_takes_that_of_its_range(open_pool):
    model = onnx.load_from_string(models.D)
    model.graph.input[0].type.tensor_type.ClearField("shape")
    async with open_pool(model.SerializeToString(), shapes={"*": ((1, 4), (8, 4))}) as pool:
        assert (pool.inputs["x"].shape, bool(pool.batching)) == ((-1, -1), True)
        np.testing.assert_array_equal((await pool.infer(rows(1, 2)))["y"], 2 * rows(1, 2) + 1)


W, B = np.eye(4, dtype=np.float32), np.float32([1, 1, 1, 1])
LINEAR = "h = MatMul(x, w) y = Add(h, b)"


@pytest.mark.parametrize("from_engine", [False, True])
async def test_an_input_with_a_default_is_optional(open_pool, target, from_engine):
    model = models.model("(float[n, 4] x, float[4] b) => (float[n, 4] y)", LINEAR, w=W, b=B)
    if from_engine and target != "cpu":
        model = await anyio.to_thread.run_sync(models.engine, model)
    x = rows(0)
    async with open_pool(model, streams=1) as pool:
        assert list(pool.inputs) == ["x"]
        assert re.search("optional +'b'", str(pool))
        found = await answers(pool, [x, {"x": x}, {"x": x, "b": 5 * B}, {"x": x, "b": B}])
        assert [outputs["y"][0, 0] for outputs in found] == [1, 1, 5, 1]
        assert pool.statistics().batches == 2


@pytest.mark.parametrize("batching", [None, False])
async def test_a_swap_brings_its_own_default_to_the_requests_that_wait(open_pool, batching):
    def scaled(k):
        signature = "(float[n, 4] x, float b) => (float[n, 4] y)"
        return models.model(
            signature, "h = Mul(x, k) y = Add(h, b)", k=np.float32(k), b=np.float32(k)
        )

    async def load(pool):
        while 20 not in seen:
            seen.update(found["y"][0, 0] for found in await answers(pool, [B[None]] * 40))

    seen = set()
    async with open_pool(scaled(1), batching=batching, streams=1) as pool:
        with anyio.fail_after(60):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(load, pool)
                await pool.swap(scaled(10))
    assert seen <= {2, 20}


@pytest.mark.parametrize(
    "target", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
async def test_weights_that_are_listed_as_inputs_stay_constants(open_pool):
    signature = "(float[n, 4] x, float[4, 4] w, float[4] b) => (float[n, 4] y)"
    async with open_pool(models.model(signature, LINEAR, w=W, b=B)) as pool:
        assert (await pool.infer(rows(0)))["y"].tolist() == [[1, 2, 3, 4]]
        with pytest.raises(InputError, match="there is no input 'b'"):
            await pool.infer({"x": rows(0), "b": B})


@pytest.mark.parametrize("classes", [[3, 4, 5, 6], ["a", "b", "c", "d"]])
async def test_zipmap_gives_an_array(open_pool, classes):
    model = onnx.load_from_string(rowwise("p = Softmax(x)"))
    labels = {"classlabels_strings" if "a" in classes else "classlabels_int64s": classes}
    model.graph.node.append(
        onnx.helper.make_node("ZipMap", ["p"], ["y"], domain="ai.onnx.ml", **labels)
    )
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    key = onnx.TensorProto.STRING if "a" in classes else onnx.TensorProto.INT64
    entry = onnx.helper.make_map_type_proto(key, onnx.helper.make_tensor_type_proto(1, []))
    model.graph.output[0].type.CopyFrom(onnx.helper.make_sequence_type_proto(entry))
    async with open_pool(model.SerializeToString()) as pool:
        assert (bool(pool.batching), list(pool.metadata["y.classes"])) == (True, classes)
        np.testing.assert_allclose((await pool.infer(np.ones((2, 4))))["y"], np.full((2, 4), 0.25))


def as_in_the_hub_cache(folder):
    (blobs := folder / "blobs").mkdir()
    (snapshot := folder / "snapshot").mkdir()
    models.save_with_external_weights(blobs, 3)
    for name in ("external.onnx", "weights.bin"):
        (blobs / name).rename(blobs / name[::-1])
        (snapshot / name).symlink_to(f"../blobs/{name[::-1]}")
    return snapshot / "external.onnx"


@pytest.mark.parametrize("options", [{"precision": "fp16"}, {"refittable": True}], ids=str)
async def test_files_that_are_symbolic_links(open_pool, tmp_path, options):
    path = await anyio.to_thread.run_sync(as_in_the_hub_cache, tmp_path)
    async with open_pool(path, streams=1, **options) as pool:
        assert (await pool.infer(rows(0)))["y"].tolist() == [[0, 3, 6, 9]]


@pytest.mark.parametrize("location", ["../weights.bin", "inner/../../weights.bin", "absolute"])
async def test_a_location_outside_the_folder_is_refused(open_pool, tmp_path, location):
    def write():
        model = onnx.load(models.save_with_external_weights(tmp_path, 3), load_external_data=False)
        entry = model.graph.initializer[0].external_data[0]
        entry.value = str(tmp_path / "weights.bin") if location == "absolute" else location
        (tmp_path / "model/inner").mkdir(parents=True)
        (tmp_path / "model/m.onnx").write_bytes(model.SerializeToString())

    await anyio.to_thread.run_sync(write)
    with pytest.raises(ModelError, match="outside its folder"):
        async with open_pool(tmp_path / "model/m.onnx", refittable=True):
            pass


async def test_a_name_that_is_not_utf8(open_pool):
    model = models.model("(float[n, 4] QQQ) => (float[n, 4] y)", "y = Neg(QQQ)")
    with pytest.raises(ModelError, match=r"not UTF-8: b'Q\\xffQ'"):
        async with open_pool(model.replace(b"QQQ", b"Q\xffQ")):
            pass

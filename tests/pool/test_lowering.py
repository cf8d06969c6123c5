"""Operators that TensorRT lacks become standard ones, with the same answers."""

import anyio
import numpy as np
import onnx
import pytest

from asynctrt.checking.expected import largest_error
from asynctrt.graph import ir_model
from asynctrt.graph.passes.lowering import has_any_to_lower, lower
from tests import models
from tests.pool.checks import answers, assert_as_alone, assert_close
from tests.pool.conftest import ON_A_GPU
from tests.step_models import step

RANDOM, MS = np.random.default_rng(0), "com.microsoft"


def floats(*shape):
    return RANDOM.normal(0, 0.4, shape).astype("f")


def codes(*shape, dtype=np.uint8):
    return RANDOM.integers(0, 100, shape).astype(dtype)


CONSTANTS = {
    **{name: floats(32) for name in ("bias", "gain", "beta")},
    "w": floats(32, 32),
    "qkv": floats(32, 96),
    "qkv_bias": floats(96),
    "filters": floats(5, 5, 3),
    "words": floats(9, 32),
    "places": floats(16, 32),
    "table": codes(9, 32),
    "step": np.float32(0.02),
    "steps": np.abs(floats(32)) / 50,
    "zero": np.uint8(99),
    "bytes": codes(32, 32),
    "zeros": codes(32),
    "signed": codes(5, 5, 3, dtype=np.int8) - 50,
    "nought": np.int8(0),
    "sums": codes(5, dtype=np.int32),
    "five": np.abs(floats(5)) / 20,
    "packed": codes(32, 2, 8) * 2,
    "blocks": np.abs(floats(64)),
    "packed_zeros": codes(32) * 2,
}
MASK, IDS = "m = Cast<to = 6>(mask)", "i = Cast<to = 6>(ids) m = Cast<to = 6>(mask)"
Q, DQ = "q = QuantizeLinear(x, step, zero)", "y = DequantizeLinear(r, step, zero)"
BODIES = {
    "gelu": f"a = {MS}.BiasGelu(x, bias) b = {MS}.FastGelu(a, bias) c = {MS}.QuickGelu(b) y "
    f"= {MS}.Gelu(c)",
    "skip": f"a, , , s = {MS}.SkipLayerNormalization(x, x, gain, beta, bias) y = Add(a, s)",
    "simplified": f"a = SimplifiedLayerNormalization(x, gain) y = "
    f"{MS}.SkipSimplifiedLayerNormalization(a, x, gain)",
    "attention": f"{MASK} y = {MS}.Attention<num_heads = 4>(x, qkv, qkv_bias, m)",
    "causal": f"y = {MS}.Attention<num_heads = 2, unidirectional = 1, scale = 0.1>(x, qkv, "
    "qkv_bias)",
    "embedded": f"{IDS} e, n = {MS}.EmbedLayerNormalization(i, , words, places, , gain, beta, m) "
    f"y = {MS}.Attention<num_heads = 4>(e, qkv, qkv_bias, n)",
    "heads": f"{MASK} y = {MS}.MultiHeadAttention<num_heads = 4>(x, x, x, qkv_bias, m)",
    "product": f"y = {MS}.FusedMatMul<alpha = 0.5, transB = 1>(x, w)",
    "convolution": f'y = {MS}.FusedConv<activation = "LeakyRelu", activation_params = '
    "[0.2], pads = [1, 1]>(x, filters)",
    "four bits": f"y = {MS}.MatMulNBits<K = 32, N = 32, bits = 4, block_size = 16>(x, "
    "packed, blocks)",
    "with zeros": f"y = {MS}.MatMulNBits<K = 32, N = 32, bits = 4, block_size = 16>(x, "
    "packed, blocks, packed_zeros)",
    "weights": "v = DequantizeLinear<axis = 1>(bytes, steps, zeros) u = Neg(v) y = MatMul(x, u)",
    "looked up": f"r = Gather(table, ids) {DQ}",
    "moved": f"{Q} t = Transpose<perm = [0, 2, 1]>(q) r = Transpose<perm = [0, 2, 1]>(t) {DQ}",
    "dynamic": "q, s, z = DynamicQuantizeLinear(x) p = MatMulInteger(q, bytes, z, zero) "
    "f = Cast<to = 1>(p) both = Mul(s, steps) y = Mul(f, both)",
    "fused dynamic": f"y = {MS}.DynamicQuantizeMatMul(x, bytes, steps, zeros, bias)",
    "linear": f"{Q} c = QLinearConv<pads = [1, 1]>(q, step, zero, signed, five, nought, "
    "step, zero, sums) "
    f"r = {MS}.QLinearAdd(c, step, zero, q, step, zero, step, zero) {DQ}",
}


def model_of(body, opset=19):
    used = {name: value for name, value in CONSTANTS.items() if name in body}
    signature = "(float[n, 5, 32] x, int64[n, 5] ids, int64[n, 5] mask) => (float[n, 5, 32] y)"
    proto = onnx.load_from_string(models.model(signature, body, **used))
    proto.opset_import[0].version = opset
    proto.opset_import.add(domain=MS, version=1)
    return proto


def requests():
    random = np.random.default_rng(1)
    return [
        {
            "x": random.normal(0, scale, (2, 5, 32)).astype("f"),
            "ids": random.integers(0, 9, (2, 5)),
            "mask": np.int64([[1] * 5, [1, 1, 1, 0, 0]]),
        }
        for scale in (1, 0.1, 0)
    ]


@pytest.mark.parametrize("opset", [14, 19])
@pytest.mark.parametrize("name", BODIES)
def test_the_answer_stays(name, opset):
    proto = model_of(BODIES[name], opset)
    lowered = ir_model.read(proto, [lower])
    assert not has_any_to_lower(lowered)
    assert not any(v.dtype and "INT8" in v.dtype.name for n in lowered.graph for v in n.inputs if v)
    found, wanted = (
        models.alone(own.SerializeToString(), requests())
        for own in (ir_model.write(lowered), proto)
    )
    for a, b in zip(found, wanted, strict=True):
        if name == "linear":  # A product that lies on a step's edge may round either way.
            assert np.abs(a["y"] - b["y"]).max() < 0.021
            assert (a["y"] != b["y"]).mean() < 0.01
        else:
            assert_close(a["y"], b["y"], rtol=1e-4, atol=1e-4)


def test_what_tensorrt_takes_or_floats_would_change_is_left():
    symmetric = "q = QuantizeLinear(x, step, nought) y = DequantizeLinear(q, step, nought)"
    assert not has_any_to_lower(ir_model.read(model_of(symmetric)))
    exact = f"{Q} p = MatMulInteger(q, bytes) r = Neg(p) y = Cast<to = 1>(r)"
    assert "MatMulInteger" in [
        node.op_type for node in ir_model.read(model_of(exact), [lower]).graph
    ]


@ON_A_GPU
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("name", [name for name in BODIES if name != "linear"])
async def test_it_is_one_engine(name, open_pool):
    model = model_of(BODIES[name]).SerializeToString()
    async with open_pool(model, fallback=False, streams=1, max_batch=2) as pool:
        assert bool(pool.batching) == ("dynamic" not in name)
        found = await answers(pool, requests())
    for a, b in zip(
        found, await anyio.to_thread.run_sync(models.alone, model, requests()), strict=True
    ):
        assert largest_error(a["y"], b["y"]) < 3e-3  # TensorRT multiplies in TF32.


@ON_A_GPU
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
async def test_a_small_scatter_stays_on_the_gpu_and_a_large_one_falls_back(reduction, open_pool):
    model = models.model(
        "(float[6, 3] x, int64[e, 3] to, float[e, 3] sent) => (float[6, 3] y)",
        f'a = MatMul(x, w) y = ScatterElements<reduction = "{reduction}">(a, to, sent)',
        w=np.eye(3, dtype="f"),
    )
    given = [
        {"x": floats(6, 3), "to": RANDOM.integers(-6, 5, (e, 3)), "sent": floats(e, 3)}
        for e in (1, 9)
    ]
    for most, places in ((9, ["cuda:0"]), (1 << 22, ["cuda:0", "cpu"])):
        async with open_pool(model, axes={"e": (1, 9, most)}, max_batch=None, streams=1) as pool:
            await assert_as_alone(model, given, await answers(pool, given))
            assert [stage.device for stage in pool.stages] == places


@pytest.mark.parametrize("outputs", ["y", "y, keys, values"])
@pytest.mark.anyio
@ON_A_GPU
async def test_the_standard_attention_is_spelled_out(open_pool, outputs):
    pytest.importorskip("onnxruntime", "1.23", "the graph has opset 23")
    mask = np.triu(np.full((3, 3), np.finfo("f").min))  # Its first row is hidden wholly.
    past = ', "", x, x' if "keys" in outputs else ", mask"
    signature = "(float[n, 2, 3, 4] x) => (float[n, 2, 3, 4] y)"
    model = step(signature, f"{outputs} = Attention(x, x, x{past})", opset=23, mask=mask)
    given = [{"x": floats(rows, 2, 3, 4)} for rows in (1, 2)]
    async with open_pool(model, fallback=False, streams=1) as pool:
        await assert_as_alone(model, given, await answers(pool, given))

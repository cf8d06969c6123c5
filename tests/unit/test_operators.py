"""Each operator's rule against ONNX Runtime: its shapes, and which inputs reach which outputs."""

import numpy as np
import onnx
import pytest

from asynctrt.graph import ir_model
from asynctrt.graph.analysis.evaluation import Evaluator
from asynctrt.graph.analysis.probe import Probe
from asynctrt.graph.analysis.rows import study_rows
from tests import models

SHAPE = (3, 4, 6)
RANDOM = np.random.default_rng(0)
CONSTANTS = {
    **{f"i{n}": np.int64([n]) for n in range(4)},
    "s0": np.int64(0),
    "s2": np.int64(2),
    "back": np.int64([-1]),
    "far": np.int64([-99]),
    "pads": np.int64([0, 1, 2, 0, 0, -1]),
    "twice": np.int64([1, 2, 1]),
    "yes": np.True_,
    "up": np.float32([1, 1, 2]),
    "hot": np.float32([0, 1]),
    "pair": np.int64([[0, 1], [2, 3]]),
    **{
        name: RANDOM.normal(size=shape).astype(np.float32)
        for name, shape in {
            "w": (6, 5),
            "v": (6,),
            "c": (4,),
            "k": (2, 4, 3),
            "kt": (4, 2, 3),
            "table": (6, 30),
            "gw": (1, 6, 6),
            "gr": (1, 6, 2),
        }.items()
    },
}
BRANCH = "%s () => (float[a, b, d] z) { z = %s(x) }"
APART = [
    "y = Transpose<perm = [2, 0, 1]>(x)",
    "y = Flatten(x)",
    "a = Unsqueeze(x, back) y = Squeeze(a, i3)",
    "y = Tile(x, twice)",
    "y = Concat<axis = -1>(x, x)",
    "a, y = Split<axis = 2, num_outputs = 2>(x)",
    "y = Slice(x, back, far, i2, back)",
    "y = Pad(x, pads)",
    'y = Pad<mode = "reflect">(x, pads)',
    "y = Trilu(x, i1)",
    "y = Resize(x, , up)",
    'y = Resize<mode = "linear">(x, , up)',
    "y = Gather<axis = 2>(x, pair)",
    "a = ArgMax<axis = 2>(x) y = GatherElements<axis = 2>(x, a)",
    "a = ArgMin<axis = 2, keepdims = 0>(x) y = Gather(table, a)",
    "a = ArgMax<axis = 2, keepdims = 0>(x) y = OneHot<axis = 1>(a, s2, hot)",
    "a, b = TopK(x, i2) y = ScatterElements<axis = 2>(x, b, a)",
    "y = ReduceL2<keepdims = 0>(x, i1)",
    "y = LogSoftmax<axis = 1>(x)",
    "y = LayerNormalization(x, v)",
    "y = InstanceNormalization(x, c, c)",
    "a = Abs(c) y = BatchNormalization(x, c, c, c, a)",
    "y = CumSum<exclusive = 1>(x, s2)",
    "y = MatMul(x, w)",
    "y = MatMul(x, v)",
    'y = Einsum<equation = "...ij,...kj->...ik">(x, x)',
    "y = Conv<strides = [2], pads = [1, 1]>(x, k)",
    "y = ConvTranspose(x, kt)",
    "y = AveragePool<kernel_shape = [2]>(x)",
    "y = GlobalMaxPool(x)",
    "a = Transpose<perm = [1, 0, 2]>(x) y = GRU<hidden_size = 2>(a, gw, gr)",
    "y = Loop<body = b (int64 i, bool go, float[a, b, d] h) => (bool on, float[a, b, d] z) "
    "{ on = Identity(go) z = Tanh(h) }>(s2, yes, x)",
]
MIXED = [
    "y = Slice(x, back, far, i0, back)",
    "a = Transpose<perm = [1, 0, 2]>(x) s = Shape(x) y = Reshape(a, s)",
    "y = LpNormalization<axis = 0>(x)",
    "y = MeanVarianceNormalization<axes = [0, 2]>(x)",
    'y = Einsum<equation = "aij,bij->aij">(x, x)',
    "y = GRU<hidden_size = 2>(x, gw, gr)",
    "a = ArgMax<axis = 0>(x) b = GatherElements(x, a) y = Add(x, b)",
    "a = ReduceMax<keepdims = 0>(x) m = ReduceMin<keepdims = 0>(v) b = Greater(a, m) "
    f"y = If<then_branch = {BRANCH % ('p', 'Neg')}, else_branch = {BRANCH % ('q', 'Abs')}>(b)",
    "y = Loop<body = b (int64 i, bool go, float[a, b, d] h) => (bool on, float[a, b, d] z) "
    "{ on = Identity(go) z = Softmax<axis = 0>(h) }>(s2, yes, x)",
]


@pytest.mark.parametrize("body", APART + MIXED)
def test_a_rule_agrees_with_onnx_runtime(body):
    proto = onnx.load_from_string(
        models.model("(float[n, 4, 6] x) => (float y)", body, **CONSTANTS)
    )
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    x = RANDOM.normal(size=SHAPE).astype(np.float32)
    ((found,),) = [o.values() for o in models.alone(proto.SerializeToString(), [{"x": x}])]
    evaluator = Evaluator(ir_model.read(proto), lambda: None)
    probe = Probe(evaluator, {"x": SHAPE}, {}, {})
    trace = probe.run()
    assert (trace.gap(), trace.values[evaluator.outputs["y"]].shape) == ("", found.shape)

    rows = study_rows(probe, [], 8)
    assert rows.merging.kind == ("refuted" if body in MIXED else "proven")
    if body in APART:
        (alone,) = models.alone(proto.SerializeToString(), [{"x": x[1:2]}])
        np.testing.assert_allclose(found.take([1], rows.output_axes["y"]), alone["y"], atol=1e-5)

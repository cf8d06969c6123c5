"""Models with steps, which both the pool's tests and the real builder take."""

import numpy as np
import onnx

from asynctrt import steps
from tests import models

MEAN, SCALE = [1, 2, 3], [0.5, 0.25, 2]
OPSETS = (7, 9, 10, 11, 13, 18, 21)
LENGTHS = {"length": (1, 32)}
TABLE = np.random.default_rng(0).integers(-8, 9, (50, 6)).astype(np.float32)


def at_opset(opset, serialized, oldest_ir=4):
    """Before IR version 4, weights are inputs too, which the simulated parser does not know."""
    proto = onnx.load_from_string(serialized)
    proto.opset_import[0].version = opset
    proto.ir_version = max(onnx.helper.find_min_ir_version_for(proto.opset_import), oldest_ir)
    if proto.ir_version < 4:
        for tensor in proto.graph.initializer:
            listed = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            proto.graph.input.append(listed)
    return proto.SerializeToString()


def negating(shape, element="float"):
    return models.model(f"({element}[{shape}] x) => ({element}[{shape}] y)", "y = Neg(x)")


def embedding(table=TABLE):
    element = "float16" if table.dtype == np.float16 else "float"
    return models.model(
        f"(int64[n, length] ids, int64[n, length] mask) => ({element}[n, length, 6] y)",
        "y = Gather(table, ids)",
        table=table,
    )


def step(signature, body, opset=19, **constants):
    return at_opset(opset, models.model(signature, body, **constants))


PLUS_ONE = step("(float[r, 4] a) => (float[r, 4] b)", "b = Add(a, one)", one=np.float32(1))
BEST = step(
    "(float[r, c] a) => (int64[r] best)", "best = ArgMax<axis = 1, keepdims = 0>(a)", opset=13
)
PIXELS = {"before": {"x": steps.pixels(MEAN, SCALE)}}
POOLED = {"after": {"y": steps.mean_pool("mask")}, "axes": LENGTHS}
BUILT = [
    *((at_opset(opset, embedding()), POOLED) for opset in OPSETS),
    *(
        (at_opset(opset, negating("n, 3, 5, 6")), PIXELS | {"after": {"y": steps.top_k(2)}})
        for opset in OPSETS
    ),
    (embedding(TABLE.astype(np.float16)), POOLED),
    (embedding(), POOLED | {"precision": "fp16"}),
    (negating("n, 5, 6, 3", "float16"), PIXELS),
    (negating("1, 3, h, w"), PIXELS | {"axes": {"h": (2, 8), "w": (2, 8)}}),
    (negating("n, 1, 5, 6"), {"before": {"x": steps.pixels()}, "precision": "fp16"}),
    (negating("n, 7, 90"), {"after": {"y": steps.detections()}}),
    (negating("n, 4000"), {"after": {"y": steps.top_k(3840)}}),
    (negating("n, w"), {"after": {"y": steps.top_k(2)}, "axes": {"w": (2, 64)}}),
    *((negating("n, 8", e), {"after": {"y": steps.top_k(2)}}) for e in ("int32", "bfloat16")),
    (at_opset(11, models.D), {"before": {"x": PLUS_ONE}, "after": {"y": [PLUS_ONE, BEST]}}),
]

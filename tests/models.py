"""Small ONNX models, written in ONNX's text syntax."""

import numpy as np
import onnx

from asynctrt.backends.protocol import Options
from asynctrt.backends.source import identify
from asynctrt.backends.tensorrt.build import build_engine
from asynctrt.backends.tensorrt.library import load_library
from asynctrt.cuda.device import get_device


def model(signature, body, **constants):
    header = '<ir_version: 9, opset_import: ["" : 19]>'
    proto = onnx.parser.parse_model(f"{header} model {signature} {{ {body} }}")
    for name, value in constants.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return proto.SerializeToString()


def engine(model, max_batch=None):
    """The model, built for the first GPU."""
    device = get_device(0)
    with device:
        options = Options("cuda", streams=None, max_batch=max_batch, shapes={}, graphs=True)
        return bytes(build_engine(load_library(), identify(model), options, device.capability)[0])


def double(shape="n, 4"):
    """y = 2x + 1."""
    return model(
        f"(float[{shape}] x) => (float[{shape}] y)",
        "twice = Mul(x, two) y = Add(twice, one)",
        two=np.float32(2),
        one=np.float32(1),
    )


def rowwise(body, output="float[n, 4]", **constants):
    return model(f"(float[n, 4] x) => ({output} y)", body, **constants)


def identity(onnx_type):
    return model(f"({onnx_type}[n, 4] x) => ({onnx_type}[n, 4] y)", "y = Identity(x)")


def exact_matmul(width=64, layers=4):
    """A MatMul network, and numpy's answer to it, for integer inputs from -8 to 8.

    Each layer adds or subtracts two of its inputs, so every value is a small integer, which
    any order of summation gets exactly, in TF32 too.
    """
    random = np.random.default_rng(0)
    eye = np.eye(width, dtype=np.float32)
    weights = {
        f"w{i}": eye[random.permutation(width)] - eye[random.permutation(width)][::-1] * (-1) ** i
        for i in range(layers)
    }
    names = ["x", *(f"h{i}" for i in range(layers - 1)), "y"]
    body = " ".join(f"{names[i + 1]} = MatMul({names[i]}, w{i})" for i in range(layers))
    product = np.linalg.multi_dot(list(weights.values()))
    signature = f"(float[n, {width}] x) => (float[n, {width}] y)"
    return model(signature, body, **weights), lambda x: x @ product


def rows(value, count=1, width=4):
    """Rows that are distinct from one another, and from those of any other whole `value`."""
    return (value * 1000 + np.arange(count * width, dtype=np.float32)).reshape(count, width)


D = double()
SOFTMAX_OVER_ROWS = rowwise("y = Softmax<axis = 0>(x)")
NON_ZERO = model("(float[n] x) => (int64[1, k] y)", "y = NonZero(x)")
ADD = model("(float[n, w] a, float[n, w] b) => (float[n, w] y)", "y = Add(a, b)")
THREE = model(
    "(float[n, 4] x) => (float[n, 4] negative, float[n, 4] doubled, float[n, 8] twice)",
    "negative = Neg(x) doubled = Add(x, x) twice = Concat<axis = 1>(x, x)",
)

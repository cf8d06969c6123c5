"""Small ONNX models, written in ONNX's text syntax."""

import re

import numpy as np
import onnx

import asynctrt
from asynctrt.graph.onnx_file import require


def model(signature, body, **constants):
    header = '<ir_version: 9, opset_import: ["" : 19]>'
    # Only a recent parser takes an axis's name in quotes, so those are put in afterwards.
    names = re.findall(r'"([^"]*)"', "".join(re.findall(r"\[.*?\]", signature)))
    quoted = {f"quoted{n}": name for n, name in enumerate(names)}
    for plain, name in quoted.items():
        signature = signature.replace(f'"{name}"', plain)
    proto = onnx.parser.parse_model(f"{header} model {signature} {{ {body} }}")
    for value in (*proto.graph.input, *proto.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in quoted:
                dim.dim_param = quoted[dim.dim_param]
    for name, value in constants.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return proto.SerializeToString()


def engine(model, max_batch=None, **options):
    return asynctrt.build(model, max_batch=max_batch, progress=False, **options)


def double(shape="n, 4"):
    """y = 2x + 1."""
    return model(
        f"(float[{shape}] x) => (float[{shape}] y)",
        "twice = Mul(x, two) y = Add(twice, one)",
        two=np.float32(2),
        one=np.float32(1),
    )


def with_axis_names(serialized, *names):
    """Give every free axis of the inputs and outputs the name at its place, or none."""
    proto = onnx.load_from_string(serialized)
    for value in (*proto.graph.input, *proto.graph.output):
        for dim, name in zip(value.type.tensor_type.shape.dim, names, strict=True):
            if name:
                dim.dim_param = name
            else:
                dim.ClearField("dim_param")
    return proto.SerializeToString()


def save_with_external_weights(folder, factor):
    """y = factor * x. The ONNX file is the same whatever the factor."""
    proto = onnx.load_from_string(rowwise("y = MatMul(x, w)", w=np.eye(4, dtype="f") * factor))
    (folder / "weights.bin").unlink(missing_ok=True)
    path = folder / "external.onnx"
    onnx.save(proto, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def rowwise(body, output="float[n, 4]", **constants):
    return model(f"(float[n, 4] x) => ({output} y)", body, **constants)


def identity(onnx_type):
    return model(f"({onnx_type}[n, 4] x) => ({onnx_type}[n, 4] y)", "y = Identity(x)")


def exact_matmul(width=64, layers=4, seed=0):
    """A MatMul network, and numpy's answer to it, for integer inputs from -8 to 8.

    Each layer adds or subtracts two of its inputs, so every value is a small integer, which
    any order of summation gets exactly, in TF32 too.
    """
    random = np.random.default_rng(seed)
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


def exact_convolutions():
    """Two of them, on one image of any size. Small integers in give exact answers."""
    return model(
        "(float[1, 8, h, w] x) => (float[1, 8, h, w] y)",
        "a = Conv<pads=[1, 1, 1, 1]>(x, k) b = Relu(a) y = Conv<pads=[1, 1, 1, 1]>(b, k)",
        k=np.random.default_rng(0).integers(-1, 2, (8, 8, 3, 3)).astype(np.float32),
    )


def shortcuts(blocks=12, width=64):
    """Each block adds two convolutions of its input, as ResNet's first in each stage does."""
    random, weights, body = np.random.default_rng(0), {}, ""
    for n in range(blocks):
        for name, size in (("a", 3), ("b", 1), ("c", 1)):
            kernel = random.standard_normal((width, width, size, size), "f4")
            weights[f"k{name}{n}"] = kernel * (width * size * size) ** -0.5
            weights[f"s{name}{n}"] = random.standard_normal(width, "f4") / 10
        x, y = f"h{n}" if n else "x", f"h{n + 1}" if n + 1 < blocks else "y"
        body += (
            f"a{n} = Conv<pads = [1, 1, 1, 1]>({x}, ka{n}, sa{n}) r{n} = Relu(a{n}) "
            f"b{n} = Conv(r{n}, kb{n}, sb{n}) c{n} = Conv({x}, kc{n}, sc{n}) "
            f"t{n} = Add(b{n}, c{n}) {y} = Relu(t{n}) "
        )
    tensor = f"float[n, {width}, 16, 16]"
    return model(f"({tensor} x) => ({tensor} y)", body, **weights)


def alone(serialized, requests):
    session = require("onnxruntime", "comparing").InferenceSession(serialized)
    names = [output.name for output in session.get_outputs()]
    return [dict(zip(names, session.run(None, feed), strict=True)) for feed in requests]


def recurrent_step(first="batch", second="batch", width=4):
    """One step of an LSTM. Its two states are stacked, so their rows are on the second axis."""
    random = np.random.default_rng(0)
    w, r = random.normal(0, width**-0.5, (2, 1, 4 * width, width)).astype(np.float32)
    signature = (
        f'(float["{first}", {width}] x, float[2, "{second}", {width}] state) '
        f'=> (float["{first}", {width}] y, float[2, "{second}", {width}] after)'
    )
    body = (
        "step = Unsqueeze(x, zero) h, c = Split<num_outputs = 2>(state) "
        f"all, h2, c2 = LSTM<hidden_size = {width}>(step, w, r, , , h, c) "
        "y = Squeeze(h2, zero) after = Concat<axis = 0>(h2, c2)"
    )
    return model(signature, body, w=w, r=r, zero=np.int64([0]))


def step_inputs(seed, width=4):
    values = np.random.default_rng(seed).normal(size=(3, 1, width)).astype(np.float32)
    return {"x": values[0], "state": values[1:]}


def rows(value, count=1, width=4):
    """Rows that are distinct from one another, and from those of any other whole `value`."""
    places = np.arange(count * width, dtype=np.float32).reshape(count, width)
    return np.float32(value * 1000) + places


D = double()
TRIPLE = rowwise("y = Mul(x, three)", three=np.float32(3))
SOFTMAX_OVER_ROWS = rowwise("y = Softmax<axis = 0>(x)")
NON_ZERO = model("(float[n] x) => (int64[1, k] y)", "y = NonZero(x)")
ADD = model("(float[n, w] a, float[n, w] b) => (float[n, w] y)", "y = Add(a, b)")
THREE = model(
    "(float[n, 4] x) => (float[n, 4] negative, float[n, 4] doubled, float[n, 8] twice)",
    "negative = Neg(x) doubled = Add(x, x) twice = Concat<axis = 1>(x, x)",
)
RESHAPE = model("(float[6] x, int64[2] s) => (float[a, b] y)", "y = Reshape(x, s)")
RESHAPE_RANGE = {"s": ((1, 1), (2, 3), (6, 6))}
UNNAMED_AXES = with_axis_names(double("n, 3, h, w"), None, None, "?", "?")

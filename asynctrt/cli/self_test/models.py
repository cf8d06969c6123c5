"""Small ONNX models, each with numpy's answer to it.

Their weights and inputs are small whole numbers. Every sum is then exact in any order, and in TF32
and float16 too, so a difference is a fault and not rounding.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from asynctrt.graph.onnx_file import require
from asynctrt.spec import Array

WIDTH = 64
PICTURE = (1, 32, 14, 14)
# A stage of ResNet-50, as the channels and the kernel size of each layer.
STAGE = ((1024, 1), *((256, 1), (256, 3), (1024, 1)) * 4)


class Exact(NamedTuple):
    onnx: bytes
    answer: Callable[[Array], dict[str, Array]]


def products() -> Exact:
    """Four matrix products, for rows of `WIDTH`. Each takes one of its inputs from another."""
    random, eye = np.random.default_rng(0), np.eye(WIDTH, dtype=np.float32)
    weights = {f"w{n}": random.permutation(eye) - random.permutation(eye) for n in range(4)}
    whole = np.linalg.multi_dot(list(weights.values()))
    signature = f"(float[n, {WIDTH}] x) => (float[n, {WIDTH}] y)"
    body = "a = MatMul(x, w0) b = MatMul(a, w1) c = MatMul(b, w2) y = MatMul(c, w3)"
    return Exact(_serialize(signature, body, weights), lambda x: {"y": x @ whole})


def any_length() -> Exact:
    """For rows of any length. The total shows whatever lies in the padding, unless it is zero."""
    signature = "(float[n, t] x) => (float[n, t] y, float[n, 1] total)"
    body = "y = Add(x, x) total = ReduceSum(x, axes)"
    return Exact(
        _serialize(signature, body, {"axes": np.array([1], np.int64)}),
        lambda x: {"y": x + x, "total": x.sum(1, keepdims=True)},
    )


def recurrence() -> Exact:
    """For one step of a sequence. Its answer is to all the steps so far, which are rows."""
    order, row = np.roll(np.arange(WIDTH, dtype=np.int64), 1), f"float[n, {WIDTH}]"
    signature = f"({row} x, {row} before) => ({row} y, {row} after)"
    body = "turned = Gather<axis = 1>(before, order) after = Sub(x, turned) y = Add(after, after)"

    def answer(steps: Array) -> dict[str, Array]:
        state = np.zeros((1, WIDTH), np.float32)
        for x in steps:
            state = x - state[:, order]
        return {"y": state + state}

    return Exact(_serialize(signature, body, {"order": order}), answer)


def convolutions() -> Exact:
    """For one `PICTURE`. Each channel adds two values and subtracts two, which keeps all small."""
    random, weights, body = np.random.default_rng(0), {}, []
    layers = [(PICTURE[1], 0), *STAGE, (PICTURE[1], 1)]
    names = ["x", *(f"h{n}" for n in range(len(STAGE))), "y"]
    for n, ((before, _), (after, size)) in enumerate(itertools.pairwise(layers)):
        kernels = np.zeros((after, before * size * size), np.float32)
        for sign in (1, 1, -1, -1):
            kernels[np.arange(after), random.integers(kernels.shape[1], size=after)] += sign
        weights[f"w{n}"] = kernels.reshape(after, before, size, size)
        body.append(f"c{n} = Conv<pads = {[size // 2] * 4}>({names[n]}, w{n})")
        body.append(f"{names[n + 1]} = Relu(c{n})")

    def answer(x: Array) -> dict[str, Array]:
        planes = x[0]
        for kernels in weights.values():
            margin = (kernels.shape[-1] // 2,) * 2
            padded = np.pad(planes, ((0, 0), margin, margin))
            windows = np.lib.stride_tricks.sliding_window_view(padded, PICTURE[2:], (1, 2))
            planes = np.maximum(np.tensordot(kernels, windows, 3), 0)
        return {"y": planes[None]}

    signature = f"(float{list(PICTURE)} x) => (float{list(PICTURE)} y)"
    return Exact(_serialize(signature, " ".join(body), weights), answer)


def _serialize(signature: str, body: str, weights: dict[str, Array]) -> bytes:
    onnx = require("onnx", "the self-test")
    header = '<ir_version: 9, opset_import: ["" : 19]>'
    model = onnx.parser.parse_model(f"{header} self_test {signature} {{ {body} }}")
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, weights.values(), weights))
    return bytes(model.SerializeToString())

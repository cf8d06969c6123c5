"""A random graph in the making. ONNX Runtime says whether each new layer runs, and its shape."""

import random
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper

WIDTH = 4
OPSET = 23
_TRIED = (3, 13), (2, 18)  # Rows and length. A length that is the same in both is fixed.
_MOST_VALUES = 20_000


class Tensor(NamedTuple):
    name: str
    shapes: tuple

    @property
    def rank(self):
        return len(self.shapes[0])

    def fixed(self, axis):
        """That axis's length. A layer that needs one is dropped, if it is free."""
        (length,) = {shape[axis] for shape in self.shapes}
        return length


def session(model, *, optimises=False):
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = 4, 1
    if not optimises:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])


def plain_request(rows, length):
    x = np.linspace(-1, 1, rows * length * WIDTH, dtype=np.float32).reshape(rows, length, WIDTH)
    return {"x": x, "mask": np.ones((rows, length), np.int64)}


class Draft:
    def __init__(self, seed):
        self.random, self._numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self._constants, self._count = [], [], 0
        self.tensors = [Tensor("x", tuple((*sizes, WIDTH) for sizes in _TRIED))]

    def pick(self, *choices):
        return self.random.choice(choices)

    def between(self, low, high):
        return self.random.randint(low, high)

    def axis(self, x):
        """Seldom the first, which would mostly end the hunt. Either way of writing it."""
        axis = 0 if x.rank < 2 or self.random.random() < 0.08 else self.between(1, x.rank - 1)
        return axis - self.pick(0, x.rank)

    def like(self, x):
        return self.pick(*(other for other in self.tensors if other.shapes == x.shapes))

    def weights(self, *shape):
        return self._numbers.normal(0, 0.6, shape).astype(np.float32)

    def op(self, operator, *inputs, outputs=1, **attributes):
        """An input is a tensor, a name, or a constant. Python's floats are float32."""
        domain, _, operator = operator.rpartition(".")
        names, results = list(map(self._name, inputs)), [self.new_name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(operator, names, results, domain=domain, **attributes))
        return results[0] if outputs == 1 else results

    def inner(self, inputs, write):
        """A branch or a body. `inputs` has each one's type, and `write` returns the outputs."""
        names, outer, self.nodes = [self.new_name() for _ in inputs], self.nodes, []
        try:
            results = [self.op("Identity", result) for result in write(*names)]
            given = [
                helper.make_tensor_value_info(name, kind, None if kind == 1 else ())
                for name, kind in zip(names, inputs, strict=True)
            ]
            found = list(map(helper.make_empty_tensor_value_info, results))
            return helper.make_graph(self.nodes, self.new_name(), given, found)
        finally:
            self.nodes = outer

    def new_name(self):
        self._count += 1
        return f"v{self._count}"

    def add(self, layer):
        """Returns whether it could be."""
        x = self.tensors[-1] if self.random.random() < 0.85 else self.pick(*self.tensors)
        nodes, constants = len(self.nodes), len(self._constants)
        try:
            name = layer(self, x)
            run = session(self._model(name, None)).run
            found = [run(None, plain_request(*sizes))[0] for sizes in _TRIED]
        except Exception:  # ONNX Runtime's errors have no class in common.
            found = []
        if len({a.ndim for a in found}) == 1 and all(
            0 < a.size <= _MOST_VALUES and 0 < a.ndim < 6 and np.isfinite(a).all() for a in found
        ):
            self.tensors.append(Tensor(name, tuple(a.shape for a in found)))
            return True
        del self.nodes[nodes:], self._constants[constants:]
        return False

    def finished(self):
        return self._model(self.tensors[-1].name, [None] * self.tensors[-1].rank)

    def _name(self, given):
        if given is None or isinstance(given, str | Tensor):
            return getattr(given, "name", given or "")
        array = np.asarray(given)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self._constants.append(onnx.numpy_helper.from_array(array, self.new_name()))
        return self._constants[-1].name

    def _model(self, last, shape):
        inputs = [
            helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", "t", WIDTH]),
            helper.make_tensor_value_info("mask", onnx.TensorProto.INT64, ["n", "t"]),
        ]
        y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, shape)
        nodes = [*self.nodes, helper.make_node("Identity", [last], ["y"])]
        graph = helper.make_graph(nodes, "random", inputs, [y], self._constants)
        used = {node.domain for node in nodes}
        versions = {"": OPSET, "com.microsoft": 1, "ai.onnx.ml": 3}
        opsets = [helper.make_opsetid(*pair) for pair in versions.items() if pair[0] in used]
        return helper.make_model(graph, opset_imports=opsets, ir_version=11).SerializeToString()

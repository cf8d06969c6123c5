"""Well-known architectures with seeded random weights, which cost what trained ones do."""

import math

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

# Each block's kernel, expanded width, output width, squeeze-and-excite, activation and stride.
MOBILENET_BLOCKS = [
    (3, 16, 16, False, "Relu", 1),
    (3, 64, 24, False, "Relu", 2),
    (3, 72, 24, False, "Relu", 1),
    (5, 72, 40, True, "Relu", 2),
    *[(5, 120, 40, True, "Relu", 1)] * 2,
    (3, 240, 80, False, "HardSwish", 2),
    (3, 200, 80, False, "HardSwish", 1),
    *[(3, 184, 80, False, "HardSwish", 1)] * 2,
    (3, 480, 112, True, "HardSwish", 1),
    (3, 672, 112, True, "HardSwish", 1),
    (5, 672, 160, True, "HardSwish", 2),
    *[(5, 960, 160, True, "HardSwish", 1)] * 2,
]
RANKER_TABLES = {f"id{number}": 100 * 4 ** (number % 5) for number in range(20)}
RANKER_FEATURES = {f"feature{number}": width for number, width in enumerate([1, 1, 1, 1, 4, 8, 16])}


class Network:
    """A graph in the making. A value is its name, and `widths` has its number of channels."""

    def __init__(self, dtype=np.float16):
        self.dtype, self.random = np.dtype(dtype), np.random.default_rng(0)
        self.inputs, self.nodes, self.constants, self.widths = [], [], [], {}

    def input(self, name, element, *shape):
        self.inputs.append(helper.make_tensor_value_info(name, element, ["batch", *shape]))
        self.widths[name] = shape[0]
        return name

    def image(self, side):
        image = self.input("image", TensorProto.FLOAT, 3, side, side)
        return self.op("Cast", image, to=helper.np_dtype_to_tensor_dtype(self.dtype))

    def op(self, kind, *inputs, width=None, **attributes):
        name = f"{kind}{len(self.nodes)}"
        inputs = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        self.widths[name] = width or self.widths.get(inputs[0])
        return name

    def normal(self, scale, *shape):
        return (self.random.standard_normal(shape, np.float32) * scale).astype(self.dtype)

    def conv(self, x, width, kernel=1, stride=1, *, groups=1, gain=2.0):
        """The default gain keeps the scale of what a rectifier has halved."""
        each = self.widths[x] // groups
        weights = self.normal(math.sqrt(gain / each) / kernel, width, each, kernel, kernel)
        pads = [kernel // 2 if kernel > stride else 0] * 4
        layout = {"strides": [stride] * 2, "pads": pads, "group": groups}
        return self.op("Conv", x, weights, self.normal(0.1, width), width=width, **layout)

    def dense(self, x, width):
        weights = self.normal(self.widths[x] ** -0.5, self.widths[x], width)
        return self.op("Add", self.op("MatMul", x, weights, width=width), self.normal(0.1, width))

    def join(self, *parts):
        return self.op("Concat", *parts, axis=1, width=sum(self.widths[x] for x in parts))

    def cut(self, x, start, stop):
        return self.op("Slice", x, [start], [stop], [1], width=stop - start)

    def finish(self, x, name, *shape):
        self.nodes.append(helper.make_node("Cast", [x], [name], name, to=TensorProto.FLOAT))
        output = helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape])
        graph = helper.make_graph(self.nodes, name, self.inputs, [output], self.constants)
        model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])
        onnx.checker.check_model(model, full_check=True)
        return model.SerializeToString()

    def _constant(self, value):
        array = np.asarray(value, self.dtype if isinstance(value, float) else None)
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name


def mobilenet():
    """MobileNetV3-Large, with its batch norms folded."""
    net = Network()
    x = net.op("HardSwish", net.conv(net.image(224), 16, 3, 2))
    for kernel, expanded, width, excites, activation, stride in MOBILENET_BLOCKS:
        y = x if expanded == net.widths[x] else net.op(activation, net.conv(x, expanded))
        y = net.op(activation, net.conv(y, expanded, kernel, stride, groups=expanded))
        if excites:
            squeezed = net.conv(net.op("GlobalAveragePool", y), math.ceil(expanded / 32) * 8)
            gate = net.conv(net.op("Relu", squeezed), expanded)
            y = net.op("Mul", y, net.op("HardSigmoid", gate, alpha=1 / 6))
        y = net.conv(y, width, gain=1)
        x = net.op("Add", x, y) if stride == 1 and width == net.widths[x] else y
    x = net.op("GlobalAveragePool", net.op("HardSwish", net.conv(x, 960)))
    x = net.op("HardSwish", net.dense(net.op("Flatten", x), 1280))
    return net.finish(net.dense(x, 1000), "logits", 1000)


def vit(width=384, heads=6, layers=12):
    """ViT-S/16."""
    net, tokens, each = Network(), 14 * 14 + 1, width // heads

    def norm(x):
        return net.op("LayerNormalization", x, np.ones(width, net.dtype), net.normal(0.1, width))

    def in_heads(x, order):
        split = net.op("Reshape", net.dense(x, width), [0, tokens, heads, each])
        return net.op("Transpose", split, perm=order)

    def attention(x):
        query, value = in_heads(x, [0, 2, 1, 3]), in_heads(x, [0, 2, 1, 3])
        scores = net.op("Mul", net.op("MatMul", query, in_heads(x, [0, 2, 3, 1])), each**-0.5)
        mixed = net.op("MatMul", net.op("Softmax", scores, axis=-1), value)
        mixed = net.op("Transpose", mixed, perm=[0, 2, 1, 3])
        return net.dense(net.op("Reshape", mixed, [0, tokens, width]), width)

    def gelu(x):
        gate = net.op("Add", net.op("Erf", net.op("Div", x, math.sqrt(2))), 1.0)
        return net.op("Mul", net.op("Mul", x, gate), 0.5)

    x = net.op("Reshape", net.conv(net.image(224), width, 16, 16), [0, width, tokens - 1])
    x = net.op("Transpose", x, perm=[0, 2, 1])
    shape = net.op("Concat", net.op("Shape", x, end=1), [1, width], axis=0)
    x = net.op("Concat", net.op("Expand", net.normal(1, 1, 1, width), shape), x, axis=1)
    x = net.op("Add", x, net.normal(0.1, 1, tokens, width), width=width)
    for _ in range(layers):
        x = net.op("Add", x, attention(norm(x)))
        x = net.op("Add", x, net.dense(gelu(net.dense(norm(x), 4 * width)), width))
    return net.finish(net.dense(net.op("Gather", norm(x), 0, axis=1), 1000), "logits", 1000)


def detector(side=640, classes=80, bins=16):
    """YOLOv8s, as far as its decoded boxes and class scores."""
    net, strides = Network(), (8, 16, 32)

    def conv(x, *layout):
        x = net.conv(x, *layout)
        return net.op("Mul", x, net.op("Sigmoid", x))

    def stage(x, width, depth=1, *, residual=False):
        x, half = conv(x, width), width // 2
        parts = [net.cut(x, 0, half), net.cut(x, half, width)]
        for _ in range(depth):
            y = conv(conv(parts[-1], half, 3), half, 3)
            parts.append(net.op("Add", parts[-1], y) if residual else y)
        return conv(net.join(*parts), width)

    def doubled(x):
        return net.op("Resize", x, "", np.float32([1, 1, 2, 2]), mode="nearest")

    def head(levels, hidden, width):
        maps = [net.conv(conv(conv(x, hidden, 3), hidden, 3), width) for x in levels]
        return net.op("Concat", *(net.op("Reshape", x, [0, width, -1]) for x in maps), axis=2)

    levels = [conv(net.image(side), 32, 3, 2)]
    for width, depth in ((64, 1), (128, 2), (256, 2), (512, 1)):
        levels.append(stage(conv(levels[-1], width, 3, 2), width, depth, residual=True))
    pooled = [conv(levels[-1], 256)]
    for _ in range(3):
        pooled.append(net.op("MaxPool", pooled[-1], kernel_shape=[5, 5], pads=[2] * 4))
    coarse = conv(net.join(*pooled), 512)
    middle = stage(net.join(doubled(coarse), levels[-2]), 256)
    fine = stage(net.join(doubled(middle), levels[-3]), 128)
    middle = stage(net.join(conv(fine, 128, 3, 2), middle), 256)
    coarse = stage(net.join(conv(middle, 256, 3, 2), coarse), 512)

    cells = [np.indices([side // stride] * 2)[::-1].reshape(2, -1) + 0.5 for stride in strides]
    centres = np.concatenate(cells, axis=1).astype(net.dtype)[None]
    scales = np.repeat(strides, [level.shape[1] for level in cells]).astype(net.dtype)
    odds = net.op("Reshape", head((fine, middle, coarse), 64, 4 * bins), [0, 4, bins, -1])
    odds = net.op("Softmax", net.op("Transpose", odds, perm=[0, 2, 1, 3]), axis=1)
    reach = net.op("Conv", odds, np.arange(bins, dtype=net.dtype).reshape(1, bins, 1, 1))
    reach = net.op("Reshape", reach, [0, 4, -1])
    before, after = net.cut(reach, 0, 2), net.cut(reach, 2, 4)
    middles = net.op("Add", net.op("Mul", net.op("Sub", after, before), 0.5), centres)
    boxes = net.op("Mul", net.join(middles, net.op("Add", before, after)), scales)
    scores = net.op("Sigmoid", head((fine, middle, coarse), 128, classes))
    return net.finish(net.join(boxes, scores), "detections", 4 + classes, len(scales))


def ranker(width=16):
    """An embedding for each id and the float features, through an MLP to one score."""
    net, parts = Network(np.float32), []
    for name, size in RANKER_TABLES.items():
        found = net.op("Gather", net.normal(1, size, width), net.input(name, TensorProto.INT64, 1))
        parts.append(net.op("Flatten", found, width=width))
    parts += [net.input(name, TensorProto.FLOAT, size) for name, size in RANKER_FEATURES.items()]
    x = net.join(*parts)
    for hidden in (256, 128, 64):
        x = net.op("Relu", net.dense(x, hidden))
    return net.finish(net.op("Sigmoid", net.dense(x, 1)), "score", 1)


def ranker_inputs(seed):
    random = np.random.default_rng(seed)
    ids = {name: random.integers(size, size=(1, 1)) for name, size in RANKER_TABLES.items()}
    return ids | {name: random.random((1, n), np.float32) for name, n in RANKER_FEATURES.items()}

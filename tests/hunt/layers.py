"""Each layer adds some nodes to a draft, and returns the name of a float tensor."""

import numpy as np
from onnx import TensorProto as Type

LAYERS = []
FAR = 1 << 40
UNARY = """
    Neg Abs Sign Floor Ceil Round Exp Tanh Relu Asinh Atan Celu Cos Elu Erf Gelu HardSigmoid
    HardSwish LeakyRelu Mish Selu Shrink Sigmoid Sin Softplus Softsign ThresholdedRelu
    Identity Dropout com.microsoft.Gelu com.microsoft.FastGelu com.microsoft.QuickGelu
"""
REDUCTIONS = "Mean Sum Prod Max Min L1 L2 SumSquare LogSumExp"
COMPARISONS = "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"


def layer(function):
    LAYERS.append(function)
    return function


def floats(d, x):
    return d.op("Cast", x, to=Type.FLOAT)


def length(d, x, axis):
    return d.op("Gather", d.op("Shape", x), axis)


def counted(d, x, axis, start=0, step=1):
    return d.op("Range", start, length(d, x, axis), step)


def along(d, vector, x, axis):
    """Lined up with that axis of x."""
    others = [n for n in range(x.rank) if n != axis % x.rank]
    return d.op("Unsqueeze", vector, others) if others else vector


def turned(d, x):
    return d.op("Transpose", x, perm=[0, 2, 1])


def hidden(d, scores, mask):
    """Each way in which exporters keep a softmax or a maximum from some places."""
    low = d.pick(-1e4, -1e4, -1e9, float(np.finfo(np.float32).min), -np.inf, -30.0)
    if np.isinf(low) or d.pick(0, 0, 1):
        return d.op("Where", d.op("Cast", mask, to=Type.BOOL), scores, low)
    return d.op("Add", scores, d.op("Mul", d.op("Sub", 1.0, floats(d, mask)), low))


def masked(d, x):
    return d.op("Mul", x, floats(d, d.op("Unsqueeze", "mask", [2])))


# Elementwise


@layer
@layer
def unary(d, x):
    return d.op(d.pick(*UNARY.split()), x)


@layer
def on_a_part_of_the_line(d, x):
    if d.pick(0, 1):
        operator = d.pick("Acos", "Asin", "Atanh", "Tan", "Sinh", "Cosh")
        return d.op(operator, d.op("Mul", d.op("Tanh", x), 0.9))
    operator = d.pick("Sqrt", "Log", "Reciprocal", "Acosh")
    return d.op(operator, d.op("Add", d.op("Abs", x), d.pick(0.0, 1.0)))


@layer
@layer
def binary(d, x):
    other = d.pick(d.like(x), d.like(x), d.pick(*d.tensors), 0.0, 2.0, -3e4)
    operator = d.pick("Add", "Sub", "Mul", "Div", "Min", "Max", "Sum", "Mean", "PRelu")
    return d.op(operator, *d.pick((x, other), (other, x)))


@layer
def with_numbers(d, x):
    return d.pick(
        lambda: d.op("Pow", x, d.pick(0.0, 2.0, 3.0, -1.0)),
        lambda: d.op("Clip", x, d.pick(None, -0.5, 0.5), d.pick(None, 1.0)),
        lambda: d.op("Mod", x, 0.7, fmod=1),
        lambda: d.op("com.microsoft.BiasGelu", x, d.weights(x.fixed(-1))),
        lambda: d.op("CastLike", d.op(d.pick("IsNaN", "IsInf"), d.op("Log", x)), x),
    )()


@layer
def chosen(d, x):
    tests = [d.op(d.pick(*COMPARISONS), x, d.pick(0.0, 0.3, d.like(x))) for _ in range(2)]
    test = d.op(d.pick("And", "Or", "Xor"), tests[0], d.op("Not", tests[1]))
    return d.op("Where", test, d.pick(x, 1.0), d.like(x))


@layer
def bits(d, x):
    small = d.op("Cast", d.op("Mul", d.op("Sigmoid", x), 99.0), to=Type.UINT8)
    small = d.op(d.pick("BitwiseAnd", "BitwiseOr", "BitwiseXor"), small, np.uint8(21))
    return floats(d, d.op("BitShift", d.op("BitwiseNot", small), np.uint8(1), direction="RIGHT"))


@layer
def quantised(d, x):
    if d.pick(0, 0, 1):
        return d.op("DequantizeLinear", *d.op("DynamicQuantizeLinear", x, outputs=3))
    scale = 0.05, np.uint8(d.pick(0, 100))
    q = d.op("QuantizeLinear", x, *scale)
    table, kernel = (
        np.full(s, 3, np.uint8) for s in [(x.shapes[0][-1], 3), (2, x.shapes[0][1], 3)]
    )
    return d.pick(
        lambda: d.op("DequantizeLinear", q, *scale),
        lambda: floats(d, d.op("MatMulInteger", q, table, scale[1])),
        lambda: floats(d, d.op("ConvInteger", q, kernel, scale[1], pads=[1, 1])),
        lambda: floats(d, d.op("QLinearMatMul", q, *scale, table, *scale, *scale)),
        lambda: floats(d, d.op("QLinearConv", q, *scale, kernel, *scale, *scale)),
    )()


# Lengths and places


@layer
def by_a_length(d, x):
    size = d.op("Size", x) if d.pick(0, 0, 1) else length(d, x, d.axis(x))
    size = d.op(d.pick("Add", "Min", "Max", "Mod", "Div"), size, d.pick(1, 2, 5, 11, 20))
    return d.op(d.pick("Add", "Mul"), x, floats(d, size))


@layer
def by_place(d, x):
    places = counted(d, x, axis := d.axis(x))
    if d.pick(0, 0, 1):
        places = d.op("Sub", length(d, x, axis), places)
    if d.pick(0, 1):
        places = d.op("Gather", d.weights(80), places)
    return d.op("Add", x, along(d, floats(d, places), x, axis))


@layer
def from_a_table(d, x):
    end = d.op("Unsqueeze", length(d, x, axis := d.axis(x)), [0])
    ends = d.pick(([0], end), ([0], end), (d.op("Neg", end), [FAR]))
    return d.op("Add", x, along(d, d.op("Slice", d.weights(80), *ends), x, axis))


@layer
def filled(d, x):
    shape = d.op("Shape", x)
    made = d.op("ConstantOfShape", shape) if d.pick(0, 1) else d.op("Expand", 1.5, shape)
    return d.pick(made, d.op("Add", made, x), d.op("Concat", made, x, axis=d.axis(x)))


# Movement


@layer
@layer
def transposed(d, x):
    order = list(range(first := d.pick(0, 1, 1, 1), x.rank))
    d.random.shuffle(order)
    return d.op("Transpose", x, perm=[*range(first), *order])


@layer
def channels_first(d, x):
    return turned(d, x)


@layer
def reshaped(d, x):
    keep = [0] * d.between(0, x.rank - 1)
    return d.op("Reshape", x, keep + d.pick([-1], [-1, 2], [2, -1], [1, -1], [-1, 2, 2], [-1, 1]))


@layer
def there_and_back(d, x):
    flat = d.pick(
        lambda: d.op("Flatten", x, axis=d.between(0, x.rank)),
        lambda: d.op("Reshape", x, [-1, x.fixed(-1)]),
        lambda: d.op("Reshape", x, [d.pick(0, 1, 2), -1]),
        lambda: d.op("Squeeze", x),
        lambda: d.op("Transpose", x),
    )()
    flat = d.pick(d.op("Tanh", flat), d.op("Softmax", flat), d.op("CumSum", flat, 0))
    return d.op("Reshape", flat, d.op("Shape", x))


@layer
def thin_axes(d, x):
    wider = d.op("Unsqueeze", x, [axis := d.between(-x.rank - 1, x.rank)])
    return d.pick(wider, d.op("Squeeze", wider, [axis]), d.op("Squeeze", wider))


@layer
def tiled(d, x):
    times = [1] * x.rank
    times[d.axis(x)] = 2
    return d.op("Tile", x, times)


@layer
def joined(d, x):
    other = d.pick(d.like(x), d.op("Slice", x, [0], [1], [axis := d.axis(x)]))
    whole = d.op("Concat", *d.pick((x, other), (other, x)), axis=axis)
    return d.pick(whole, *d.op("Split", whole, axis=axis, num_outputs=2, outputs=2))


@layer
@layer
def sliced(d, x):
    step = d.pick(1, 1, 1, 2, 3, -1, -2)
    ends = [d.pick(0, 0, 0, 1, 2, -1, -3, -FAR), d.pick(FAR, FAR, 1, 3, 7, 12, -1, -2)]
    start, end = ends if step > 0 else (ends[1], d.pick(-FAR, 0))
    return d.op("Slice", x, [start], [end], [d.axis(x)], [step])


@layer
def differenced(d, x):
    lag, axes = d.pick(1, 2, 9), [d.axis(x)]
    late = d.op("Slice", d.op("Pad", x, [lag, 0], None, axes), [0], [-lag], axes)
    return d.op("Sub", x, late)


@layer
def padded(d, x):
    pads, mode = [d.between(-1, 2) for _ in "ab"], d.pick("constant", "constant", "edge", "reflect")
    return d.op("Pad", x, pads, d.pick(None, 1.0), [d.axis(x)], mode=d.pick(mode, mode, "wrap"))


@layer
def triangle(d, x):
    return d.op("Trilu", x, d.between(-2, 2), upper=d.pick(0, 1))


@layer
def resized(d, x):
    scales = [1.0] * x.rank
    scales[d.axis(x)] = d.pick(2.0, 2.0, 3.0, 0.5, 1.5)
    settings = {
        "mode": d.pick("nearest", "nearest", "linear"),
        "coordinate_transformation_mode": d.pick("half_pixel", "asymmetric", "align_corners"),
        "nearest_mode": d.pick("round_prefer_floor", "floor", "ceil"),
    }
    return d.op("Resize", x, None, scales, **settings)


@layer
def blocks(d, x):
    square = d.op("Tile", d.op("Unsqueeze", x, [1]), [1, 4, 1, 1])
    wide = d.op("DepthToSpace", square, blocksize=2)
    return d.op("SpaceToDepth", wide, blocksize=2) if d.pick(0, 1) else wide


# Indexing


@layer
def gathered(d, x):
    axis = d.axis(x)
    places = d.pick(
        lambda: d.pick(0, -1, 2, [0, -1], [[1, 0]], [0]),
        lambda: counted(d, x, axis, d.pick(0, 1), d.pick(1, 2)),
        lambda: d.op("Sub", counted(d, x, axis), 1),
        lambda: d.op("Div", counted(d, x, axis), 2),
        lambda: d.op("Sub", length(d, x, axis), 1),
    )()
    return d.op("Gather", x, places, axis=axis)


@layer
def at_the_extreme(d, x):
    settings = {"axis": (axis := d.axis(x)), "select_last_index": d.pick(0, 1)}
    places = d.op(d.pick("ArgMax", "ArgMin"), d.like(x), **settings)
    return d.pick(
        lambda: d.op("GatherElements", x, places, axis=axis),
        lambda: d.op("ScatterElements", x, places, floats(d, places), axis=axis),
        lambda: d.op("OneHot", places, 5, [0.0, 1.0]),
        lambda: d.op("Gather", d.weights(80), places),
    )()


@layer
def at_the_last_token(d, x):
    """As a text encoder finds its end, by a flat index or by coordinates."""
    last = d.pick(
        lambda: d.op("ArgMax", "mask", axis=1, keepdims=0, select_last_index=d.pick(0, 1)),
        lambda: d.op("Sub", d.op("ReduceSum", "mask", [1], keepdims=0), d.pick(1, 2)),
    )()
    if d.pick(0, 1):
        starts = d.op("Mul", counted(d, x, 0), d.pick(length(d, x, 1), length(d, x, 1), 1))
        return d.op("Gather", d.op("Flatten", x, axis=2), d.op("Add", starts, last))
    column = d.op("Unsqueeze", last, [1])
    if d.pick(0, 1):
        return d.op("GatherND", x, column, batch_dims=1)
    rows = d.op("Unsqueeze", counted(d, x, 0), [1])
    return d.op("GatherND", x, d.op("Concat", rows, column, axis=1))


@layer
def scattered(d, x):
    part = d.op("Slice", x, [0], [1], [axis := d.axis(x)])
    places = d.op("Expand", d.pick(0, -1, 1), d.op("Shape", part))
    return d.op("ScatterElements", x, places, d.op("Cos", part), axis=axis)


@layer
def assigned(d, x):
    rows = d.op("Unsqueeze", counted(d, x, 0), [1])
    places = d.op("Concat", rows, d.op("Expand", d.pick(0, -1), d.op("Shape", rows)), axis=1)
    if d.pick(0, 0, 1):
        return d.op("ScatterND", x, [[d.pick(0, -1)]], d.op("Cos", d.op("Gather", x, [0])))
    return d.op("ScatterND", x, places, d.op("Cos", d.op("Gather", x, 0, axis=1)))


@layer
def top(d, x):
    found = d.op("TopK", x, [d.pick(1, 2)], axis=d.axis(x), largest=d.pick(0, 1), outputs=2)
    return floats(d, d.pick(*found))


@layer
def sampled(d, x):
    image, size = d.op("Unsqueeze", x, [1]), d.op("Shape", x, end=1)
    theta = d.op("Expand", d.weights(1, 2, 3), d.op("Concat", size, [2, 3], axis=0))
    grid = d.op("AffineGrid", theta, d.op("Concat", size, [1, 3, 2], axis=0))
    return d.op("GridSample", image, grid, padding_mode=d.pick("zeros", "border"))


# Reductions


@layer
@layer
def reduced(d, x):
    axes = d.pick([d.axis(x)], [d.axis(x)], [d.axis(x)], list(range(1, x.rank)), None)
    keeps = d.pick(0, 1, 1)
    found = d.op("Reduce" + d.pick(*REDUCTIONS.split()), x, axes, keepdims=keeps)
    return d.op("Sub", x, found) if keeps and d.pick(0, 1) else found


@layer
@layer
def pooled_by_the_mask(d, x):
    mask = d.op("Unsqueeze", "mask", [2])
    if d.pick(0, 1):
        operator = d.pick("ReduceMax", "ReduceLogSumExp", "ReduceMin")
        return d.op(operator, hidden(d, x, mask), [1])
    operator = d.pick("ReduceSum", "ReduceSum", "ReduceL2", "ReduceMax", "ReduceMean")
    count = d.op("Max", d.op("ReduceSum", floats(d, mask), [1]), 1.0)
    return d.op("Div", d.op(operator, masked(d, x), [1]), count)


@layer
def of_logarithms(d, x):
    return d.op("ReduceLogSum", d.op("Abs", x), [d.axis(x)])


@layer
def normalised_along(d, x):
    operator = d.pick("Softmax", "Softmax", "LogSoftmax", "Hardmax", "LpNormalization")
    if d.pick(0, 1):
        return d.op(operator, hidden(d, x, d.op("Unsqueeze", "mask", [2])), axis=1)
    return d.op(operator, x, axis=d.axis(x))


@layer
def normalised(d, x):
    def ones(axis):
        return np.ones(x.fixed(axis))

    image = d.op("Unsqueeze", x, [-1])
    return d.pick(
        lambda: d.op(d.pick("LayerNormalization", "RMSNormalization"), x, ones(-1)),
        lambda: d.op("InstanceNormalization", x, ones(1), ones(1)),
        lambda: d.op("GroupNormalization", x, ones(1), ones(1), num_groups=2),
        lambda: d.op("BatchNormalization", x, *[ones(1)] * 4),
        lambda: d.op("MeanVarianceNormalization", x, axes=[d.axis(x) % x.rank]),
        lambda: d.op("LRN", image, size=3, alpha=0.5),
    )()


@layer
def summed_so_far(d, x):
    x, axis = masked(d, x) if d.pick(0, 0, 1) else x, d.axis(x)
    return d.op("CumSum", x, axis, reverse=d.pick(0, 1), exclusive=d.pick(0, 1))


# Layers


@layer
@layer
def multiplied(d, x):
    weights = d.weights(x.fixed(-1), d.pick(1, 4, 4))
    return d.pick(
        lambda: d.op("MatMul", x, weights),
        lambda: d.op("Gemm", x, weights.T, d.weights(1), transB=1),
        lambda: d.op("Einsum", x, weights, equation="...i,ij->...j"),
    )()


@layer
def contracted(d, x):
    equation = d.pick("ntc,ntd->ncd", "ntc,nsc->nts", "ntc,mtc->ntc", "ntc,ntc->nt", "ntc,nsc->nt")
    return d.op("Einsum", masked(d, x) if d.pick(0, 1) else x, d.like(x), equation=equation)


@layer
@layer
def attended(d, x):
    scores = d.op("MatMul", x, turned(d, d.like(x)))
    if d.pick(0, 1, 1):
        scores = hidden(d, scores, d.op("Unsqueeze", "mask", [d.pick(1, 1, 1, 1, 2)]))
    if d.pick(0, 0, 1):
        places = counted(d, x, 1)
        both = d.op("Unsqueeze", places, [1]), d.op("Add", places, d.pick(0, 0, 0, -1))
        ones = d.op("Expand", 1, d.op("Shape", scores, start=1))
        causal = d.op(d.pick(*COMPARISONS, "GreaterOrEqual"), *both)
        scores = hidden(d, scores, d.pick(causal, d.op("Trilu", ones, d.pick(0, 0, 1), upper=0)))
    return d.op("MatMul", d.op("Softmax", scores), d.like(x))


@layer
def attended_at_once(d, x):
    heads = d.op("Unsqueeze", x, [1])
    square = d.op(
        "Expand",
        d.op("Unsqueeze", "mask", [1, 2]),
        d.op("Shape", d.op("Unsqueeze", "mask", [1, 3])),
    )
    mask = d.pick(None, d.op("Cast", square, to=Type.BOOL), hidden(d, 0.0, square))
    return d.op(
        "Squeeze", d.op("Attention", heads, heads, heads, mask, is_causal=d.pick(0, 1)), [1]
    )


@layer
def rotated(d, x):
    places = d.op("CumSum", "mask", 1, reverse=d.pick(0, 0, 1))
    (half,) = {x.fixed(-1) // 2, -(-x.fixed(-1) // 2)}  # ONNX Runtime leaves an odd one unwritten.
    tables = [d.weights(80, half) for _ in "cs"]
    return d.op("RotaryEmbedding", x, *tables, places, num_heads=1)


def windows(d, pools=False):
    size, settings = d.between(1, 4), {"strides": [d.pick(1, 1, 2, 3)]}
    if d.pick(0, 0, 1):
        return size, settings | {"auto_pad": d.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
    pads = [d.between(0, size - pools) for _ in "ab"]
    return size, settings | {"pads": pads, "dilations": [d.pick(1, 1, 2)]}


@layer
@layer
def convolved(d, x):
    (size, settings), width = windows(d), x.fixed(2)
    source = turned(d, masked(d, x) if d.pick(0, 0, 1) else x)
    operator = d.pick("Conv", "Conv", "Conv", "ConvTranspose")
    kernel = d.weights(width, width, size)
    return turned(d, d.op(operator, source, kernel, d.pick(None, d.weights(width)), **settings))


@layer
def pooled(d, x):
    (size, settings), source = windows(d, pools=True), d.pick(x, turned(d, x))
    settings |= {"kernel_shape": [size], "ceil_mode": d.pick(0, 0, 1)}
    return d.pick(
        lambda: floats(d, d.pick(*d.op("MaxPool", source, outputs=2, **settings))),
        lambda: d.op("AveragePool", source, count_include_pad=d.pick(0, 1), **settings),
        lambda: d.op("LpPool", source, **settings),
        lambda: d.op(d.pick("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"), source),
    )()


@layer
def recurrent(d, x):
    operator, gates = d.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
    direction, order = d.pick("forward", "forward", "reverse"), d.pick(*[[1, 0, 2]] * 5, [0, 1, 2])
    weights = d.weights(1, 4 * gates, x.fixed(2)), d.weights(1, 4 * gates, 4)
    settings = {"hidden_size": 4, "direction": direction, "outputs": 2}
    y, last = d.op(operator, d.op("Transpose", x, perm=order), *weights, **settings)
    return d.op("Transpose", d.pick(d.op("Squeeze", y, [1]), last), perm=order)


@layer
def spectrum(d, x):
    signal = d.op("Unsqueeze", d.op("Flatten", x), [2])
    return d.pick(
        lambda: d.op("DFT", d.op("Unsqueeze", x, [-1]), None, d.axis(x) % x.rank),
        lambda: d.op("STFT", signal, 2, None, 4),
        lambda: d.op("Col2Im", d.op("Slice", x, [0], [1], [1]), [2, 2], [1, 1]),
    )()


@layer
def classical(d, x):
    table = d.op("Flatten", x, axis=d.pick(1, x.rank - 1))
    return d.pick(
        lambda: d.op("ai.onnx.ml.Normalizer", table, norm="L2"),
        lambda: d.op("ai.onnx.ml.Scaler", table, offset=[1.0], scale=[2.0]),
        lambda: d.op("ai.onnx.ml.Binarizer", table, threshold=0.2),
        lambda: d.op("ai.onnx.ml.Imputer", table, imputed_value_floats=[2.0]),
        lambda: d.op("ai.onnx.ml.LinearRegressor", table, coefficients=[1.0] * 4, intercepts=[0.0]),
    )()


# Control flow


@layer
def branched(d, x):
    test = d.pick(
        lambda: d.op("Greater", length(d, x, d.axis(x)), d.pick(0, 1, 5, 9, 15)),
        lambda: d.op("Greater", d.op("ReduceMax", x, keepdims=0), 50.0),
        lambda: d.pick(True, False),
    )()
    yes, no = (d.inner([], lambda: [d.pick(unary, summed_so_far, by_place)(d, x)]) for _ in "ab")
    return d.op("If", test, then_branch=yes, else_branch=no)


@layer
def looped(d, x):
    def turn(_, going, carried):
        return [going, d.op("Tanh", d.pick(binary, summed_so_far)(d, x._replace(name=carried)))]

    body = d.inner([Type.INT64, Type.BOOL, Type.FLOAT], turn)
    return d.op("Loop", d.pick(2, 40, length(d, x, d.axis(x))), True, x, body=body)


@layer
def scanned(d, x):
    def turn(carried, part):
        after = d.op(d.pick("Add", "Max"), d.op("Mul", carried, 0.5), part)
        return [after, d.pick(after, part)]

    axes, way = [d.axis(x) % x.rank], [d.pick(0, 0, 1)]
    settings = {"scan_input_axes": axes, "scan_output_axes": axes, "scan_input_directions": way}
    first, body = d.op("Gather", x, 0, axis=axes[0]), d.inner([Type.FLOAT] * 2, turn)
    return d.pick(*d.op("Scan", first, x, body=body, num_scan_inputs=1, outputs=2, **settings))

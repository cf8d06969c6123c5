"""Converting a float32 model to float16, except where that would overflow or change a meaning.

Nearly all the gain is in the products and convolutions, so those are converted, with the simple
operators that follow them. A tensor is wide, and stays in float32 until it reaches a product, if:

- it is an input of a model that has a product, or comes from shapes, integers or constants alone;
- it can be far larger than what it came from, as a square, an exponential or a sum can;
- it involves a constant that float16 cannot hold;
- it is on its way to being an integer, or to being compared, or it is quantised.
"""

from collections.abc import Iterable

import numpy as np
import onnx
import onnx_ir as ir

from asynctrt.graph.passes.types import infer_types, parameter_of, schema_of

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16

PRODUCTS = {"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "LSTM", "GRU", "RNN", "Attention"}
_WIDENING = {
    *("Pow", "Exp", "Cosh", "Sinh", "Reciprocal", "Log", "CumSum", "Mod", "Sin", "Cos", "Tan"),
    *("ReduceSum", "ReduceProd", "ReduceSumSquare", "ReduceL1", "ReduceL2", "ReduceLogSum"),
    *("ReduceLogSumExp", "LpNormalization", "MeanVarianceNormalization", "LRN", "Softplus"),
    *("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "GridSample", "STFT", "DFT"),
}
_ROUNDING = {
    *("Floor", "Ceil", "Round", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
    *("QuantizeLinear", "DynamicQuantizeLinear"),
}
# These operators' results are of a modest size, whatever they are given.
_NARROWING = {
    *("Softmax", "Sigmoid", "HardSigmoid", "Tanh", "Erf", "LayerNormalization"),
    *("RMSNormalization", "InstanceNormalization", "GroupNormalization"),
}
_AS_THEY_ARE = {"Constant", "Cast", "CastLike", "Shape", "Size", "If", "Loop", "Scan"}
_LARGEST, _SMALLEST = float(np.finfo(np.float16).max), float(np.finfo(np.float16).smallest_normal)


def choose_nodes(model: ir.Model) -> frozenset[int]:
    """The numbers of the nodes that are to compute in float16."""
    infer_types(model)
    nodes = list(model.graph.all_nodes())
    exact = _before_rounding(nodes)
    from_data = {value for graph in model.graphs() for value in graph.inputs}
    from_data -= {value for value in from_data if value.is_initializer()}
    wide = set(from_data) if any(node.op_type in PRODUCTS for node in nodes) else set()
    chosen = set()
    for number, node in enumerate(nodes):
        inputs = [value for value in node.inputs if value is not None]
        has_branches = node.op_type in ("If", "Loop", "Scan")
        if node.op_type not in ("Shape", "Size") and (has_branches or from_data & set(inputs)):
            from_data.update(node.outputs)
        operands = [value for place in _float_operands(node) if (value := node.inputs[place])]
        if node.op_type in PRODUCTS:
            may = not any(map(_is_dequantised, operands))
        else:
            may = node not in exact and not _widens(node) and wide.isdisjoint(operands)
        if may and operands and node.outputs[0] in from_data and all(map(_fits, operands)):
            chosen.add(number)
        elif node.op_type not in _NARROWING and not _is_a_weight(node):
            wide.update(node.outputs)
    return frozenset(chosen)


def convert(model: ir.Model, chosen: frozenset[int]) -> None:
    """Inputs and outputs keep their types, and tensors their names."""
    infer_types(model)
    nodes = list(model.graph.all_nodes())
    halved = {(nodes[n], place) for n in chosen for place in _float_operands(nodes[n])}
    results = [value for n in sorted(chosen) for value in _float_results(nodes[n])]
    operands = dict.fromkeys(v for n in sorted(chosen) for v in _operands_in(nodes[n], halved))
    for value in results:
        operands.pop(value, None)
    for value in operands:
        uses = [use for use in value.uses() if tuple(use) in halved]
        is_private = len(uses) == len(value.uses()) and not value.is_graph_output()
        if not (is_private and _halve_constant(value)):
            _redirect(uses, _cast(value, HALF))
    for value in results:
        value.dtype = HALF
        uses = [use for use in value.uses() if tuple(use) not in halved]
        if uses or value.is_graph_output():
            _redirect(uses, full := _cast(value, FLOAT))
        if value.is_graph_output() and value.graph is not None:
            value.name, full.name = full.name, value.name
            outputs = value.graph.outputs
            outputs[:] = [full if output is value else output for output in outputs]


def _operands_in(node: ir.Node, halved: set[tuple[ir.Node, int]]) -> list[ir.Value]:
    return [v for place, v in enumerate(node.inputs) if v is not None and (node, place) in halved]


def _float_parameters(node: ir.Node) -> tuple[onnx.defs.OpSchema | None, set[str]]:
    """The operator's type parameters that are float32 here, and may be float16."""
    schema = schema_of(node)
    if schema is None or node.domain or node.op_type in _AS_THEY_ARE:
        return None, set()
    may = {
        c.type_param_str
        for c in schema.type_constraints
        if "tensor(float16)" in c.allowed_type_strs
    }
    types = [(parameter_of(schema.inputs, n), v.dtype) for n, v in enumerate(node.inputs) if v]
    if node.op_type in ("Resize", "Upsample", "Dropout"):  # The rest are scales and ratios.
        types = types[:1]
    if any(dtype is None for _, dtype in types):
        return None, set()
    return schema, may & {parameter for parameter, dtype in types if dtype == FLOAT}


def _float_operands(node: ir.Node) -> list[int]:
    schema, parameters = _float_parameters(node)
    places = [place for place, value in enumerate(node.inputs) if value is not None]
    return [n for n in places if schema and parameter_of(schema.inputs, n) in parameters]


def _float_results(node: ir.Node) -> list[ir.Value]:
    schema, parameters = _float_parameters(node)
    outputs = enumerate(node.outputs)
    return [v for n, v in outputs if schema and parameter_of(schema.outputs, n) in parameters]


def _widens(node: ir.Node) -> bool:
    is_square = node.op_type == "Mul" and node.inputs[0] is node.inputs[1]
    divides = node.op_type == "Div" and _tensor(node.inputs[1]) is None
    return is_square or divides or node.op_type in _WIDENING


def _before_rounding(nodes: list[ir.Node]) -> set[ir.Node]:
    """The nodes between a product and a step at which a small error becomes a large one."""
    found: set[ir.Node] = set()
    for node in reversed(nodes):
        to_integer = node.op_type == "Cast" and not _is_float(node.attributes["to"].as_int())
        feeds = any(use.node in found for value in node.outputs for use in value.uses())
        is_float = node.outputs[0].dtype == FLOAT
        if (
            to_integer
            or node.op_type in _ROUNDING
            or (feeds and is_float and node.op_type not in PRODUCTS)
        ):
            found.add(node)
    return found


def _is_float(element: int) -> bool:
    return ir.DataType(element).is_floating_point()


def _is_a_weight(node: ir.Node) -> bool:
    """A constant, or one that is only rearranged. `_fits` judges those by their values."""
    moves = node.op_type in ("Identity", "Transpose", "Reshape", "Unsqueeze", "Squeeze", "Expand")
    return node.op_type == "Constant" or (moves and _tensor(node.inputs[0]) is not None)


def _is_dequantised(value: ir.Value) -> bool:
    """TensorRT fuses these with the product, and a cast between them would stop that."""
    node = value.producer()
    while node is not None and node.op_type in ("Transpose", "Reshape") and node.inputs[0]:
        node = node.inputs[0].producer()
    return node is not None and node.op_type == "DequantizeLinear"


def _tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """A constant's, or that of the constant which it rearranges."""
    while value is not None and (tensor := ir.convenience.get_const_tensor(value)) is None:
        node = value.producer()
        if node is None or not _is_a_weight(node):
            return None
        value = node.inputs[0]
    return None if value is None else tensor


def _fits(value: ir.Value) -> bool:
    """Among many weights a tiny one does not matter. An epsilon or a variance does."""
    if (tensor := _tensor(value)) is None or not tensor.size:
        return True
    sizes = np.abs(tensor.numpy())
    largest = float(sizes.max())
    is_variance = any(n.op_type == "BatchNormalization" and p == 4 for n, p in value.uses())
    least = float(sizes.min()) if is_variance else largest
    return largest <= _LARGEST and not (0 < least < _SMALLEST or (is_variance and not least))


def _halve_constant(value: ir.Value) -> bool:
    if (tensor := ir.convenience.get_const_tensor(value)) is None:
        return False
    half = ir.tensor(tensor.numpy().astype(np.float16), name=value.name)
    if (node := value.producer()) is None:
        value.const_value = half
    else:
        node.attributes.clear()
        node.attributes["value"] = ir.AttrTensor("value", half)
    value.dtype = HALF
    return True


def _cast(value: ir.Value, dtype: ir.DataType) -> ir.Value:
    result = ir.val(f"{value.name}_{dtype.name.lower()}", dtype, value.shape)
    cast = ir.node("Cast", [value], {"to": int(dtype)}, outputs=[result])
    if (node := value.producer()) is not None:
        node.append(cast)
    elif value.graph is not None:
        value.graph.insert_before(value.graph[0], cast)
    return result


def _redirect(uses: Iterable[tuple[ir.Node, int]], value: ir.Value) -> None:
    for node, place in uses:
        node.replace_input_with(place, value)

"""Bringing graphs to one opset.

They are only ever raised. ONNX's converter lacks many ways down, and some change the answer.
"""

import onnx
import onnx_ir as ir

from asynctrt.graph import ir_model
from asynctrt.graph.passes.pieces import Unfit

# The converter leaves these to the defaults of opset 11, which sample at other places.
_RESIZING, _RESIZING_CHANGED = ("Resize", "Upsample"), 11


def opset_of(model: ir.Model) -> int:
    """The opset is 0 if the model uses none of ONNX's own operators."""
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx", 0))


def raised(model: ir.Model, opset: int) -> ir.Model:
    if opset_of(model) in (0, opset):
        model.opset_imports[""] = opset
        return model
    resizes = any(node.op_type in _RESIZING for node in model.graph.all_nodes())
    if resizes and opset_of(model) < _RESIZING_CHANGED <= opset:
        raise Unfit(f"opset {_RESIZING_CHANGED} changed how an image is resized")
    old = ir.to_proto(model)
    try:
        new = onnx.version_converter.convert_version(old, opset)
    except Exception as error:  # The converter's errors have no base class.
        raise Unfit(str(error).rpartition("failed: ")[2]) from None
    for field in ("input", "output", "value_info"):  # The converter names every unknown length.
        new.graph.ClearField(field)
        getattr(new.graph, field).extend(getattr(old.graph, field))
    return ir_model.read(new)

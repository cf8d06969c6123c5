"""Choosing the passes that a graph needs before it is built or run, and applying them."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from asynctrt.errors import InputError
from asynctrt.findings import Edits, Findings
from asynctrt.graph import onnx_file
from asynctrt.graph.source import Source

if TYPE_CHECKING:
    import onnx_ir as ir


class Rewriter:
    """Makes the model that is built or run from the one in the file, and again after a refit."""

    def __init__(self, findings: Findings, precision: str | None, *, for_gpu: bool) -> None:
        # Only TensorRT holds like-named axes equal, and only a CPU traps in a division.
        self._edits = findings.edits if for_gpu else replace(findings.edits, untied=(), scatters={})
        if not (for_gpu or self._edits.freed or self._edits.maskings):  # These count its nodes.
            self._edits = replace(self._edits, lowers=False)
        self._precision, self._for_gpu = precision if for_gpu else None, for_gpu
        self._guards = findings.divides and not for_gpu
        self._mends = findings.troubles_tensorrt and for_gpu
        self._halved: frozenset[int] | None = None
        self.reads_weights = bool(self._precision or self._edits.lowers)
        """Whether external weights are brought in. Otherwise they are left in their files."""

    def rewritten(self, source: Source) -> bytes:
        if not self._is_needed(source.outline):
            return source.data
        return self.rewrite(source.parsed(with_external=self.reads_weights))

    def settle(self, model: Any) -> None:
        """Choose the nodes by the weights that the engine was built with, if that is yet to do."""
        if self._precision and self._halved is None:
            self.rewrite(model)

    def rewrite(self, model: Any) -> bytes:
        """`model` is left as it is. Every call converts the nodes that the first one did."""
        if not self._is_needed(model):
            return onnx_file.serialize(model, "refitting")
        purpose = "precision='fp16'" if self._precision else "rewriting the model"
        with onnx_file.using_onnx_ir(purpose, f"{purpose} failed; is the model valid ONNX?"):
            from asynctrt.graph import ir_model
            from asynctrt.graph.passes import division, edits, for_tensorrt

            passes = [
                *edits.passes_for(self._edits),
                edits.unname_unknown_axes,
                *[division.guard_divisions] * self._guards,
                *[for_tensorrt.steady_logarithms, for_tensorrt.join_copies] * self._for_gpu,
                *[for_tensorrt.spell_out_attention] * self._for_gpu,
                *[self._to_fp16] * bool(self._precision),
            ]
            return onnx_file.serialize(ir_model.write(ir_model.read(model, passes)), purpose)

    def _is_needed(self, model: Any) -> bool:
        has_unknown_axes = self._for_gpu and onnx_file.has_unknown_axes(model)
        return bool(
            self._edits != Edits()
            or self._precision
            or self._guards
            or has_unknown_axes
            or self._mends
        )

    def _to_fp16(self, model: "ir.Model") -> None:
        from asynctrt.graph.passes import fp16

        fitting = fp16.choose_nodes(model)
        self._halved = fitting if self._halved is None else self._halved
        if not self._halved <= fitting:
            raise InputError("these weights do not fit in fp16; swap the model instead")
        fp16.convert(model, self._halved)

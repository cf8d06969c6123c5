"""A model's outputs as ONNX Runtime gives them, from a pool that has ZipMap's as tensors."""

from collections.abc import Iterable, Mapping
from typing import Any

from asynctrt.errors import InputError
from asynctrt.graph import onnx_file
from asynctrt.graph.source import Source
from asynctrt.session.metadata import inputs_of, optional_inputs_of, outputs_of


class Interface:
    def __init__(self, source: Source) -> None:
        self.inputs, self.outputs = inputs_of(source.outline), outputs_of(source.outline)
        self.optional = optional_inputs_of(source.outline)
        self._names = [output.name for output in self.outputs]
        self._classes: dict[str, list[Any]] = {}
        self.source = source
        """The one to open. Its rows of scores can share a batch, which lists of maps could not."""
        if any(node.op_type == "ZipMap" for node in source.outline.graph.node):
            with onnx_file.using_onnx_ir("reading ZipMap", f"cannot read {source}:"):
                from asynctrt.graph import ir_model
                from asynctrt.graph.passes.edits import unzip, zipped_outputs

                zipped = zipped_outputs(model := ir_model.read(source.outline))
                self._classes = {str(value.name): keys for value, (_, keys) in zipped.items()}
                unzip(model)
                self.source = source.with_outline(ir_model.write(model).SerializeToString())

    def wanted(self, names: Iterable[str] | None) -> list[str]:
        """None, or no names, stands for every output."""
        if isinstance(names, str) or not isinstance(names, Iterable | None):
            raise InputError(f"output_names must be a list of names, or None for all: {names!r}")
        wanted = list(() if names is None else names) or self._names
        for name in wanted:
            if name not in self._names:
                raise InputError(
                    f"there is no output {name!r}; the model's outputs are {self._names}"
                )
        return wanted

    def feed(self, given: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(given, Mapping):
            raise InputError(
                f"input_feed must be a dict with the keys {[own.name for own in self.inputs]}, "
                f"not a {type(given).__name__}"
            )
        return {
            name: value.numpy() if is_ort_value(value) else value for name, value in given.items()
        }

    def presented(self, name: str, value: Any) -> Any:
        if (classes := self._classes.get(name)) is None:
            return value
        return [dict(zip(classes, row, strict=True)) for row in value.tolist()]


def is_ort_value(value: object) -> bool:
    return callable(getattr(value, "shape", None))

"""How an engine's kernels fared against ONNX Runtime. The cache keeps it in their entry."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from asynctrt.spec import Shapes

_VERSION = 1


@dataclass
class Record:
    faults: dict[Shapes, str] = field(default_factory=dict)
    """For each shape that has been compared. The text is empty if it was right."""
    refusal: tuple[str, Shapes] | None = None
    """The fault for which an open gave these kernels up."""
    unknown: set[Shapes] = field(default_factory=set)
    """Shapes for which there was no reference. They are not stored."""

    def encode(self) -> dict[str, Any]:
        return {
            "version": _VERSION,
            "faults": list(self.faults.copy().items()),
            "refusal": self.refusal,
        }

    def restore(self, notes: Mapping[str, Any]) -> None:
        if notes.get("version") == _VERSION:
            self.faults = {_shapes(shapes): fault for shapes, fault in notes["faults"]}
            self.refusal = (refusal := notes["refusal"]) and (refusal[0], _shapes(refusal[1]))

    def forget(self) -> None:
        """The kernels will be compiled anew."""
        self.faults.clear()
        self.unknown.clear()


def _shapes(lists: list[list[int]]) -> Shapes:
    return tuple(map(tuple, lists))

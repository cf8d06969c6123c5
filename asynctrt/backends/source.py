"""Telling what kind of model a path or bytes hold, without loading any runtime."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from asynctrt.errors import InputError, ModelError

Model: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview

_LFS_POINTER = b"version https://git-lfs"
# A plan opens with one letter, which varies with the flavour and version, and then this.
_ENGINE_MAGIC = b"trt"
# Protobuf's tag for ModelProto's first field, ir_version.
_ONNX_TAG = b"\x08"


@dataclass(frozen=True)
class Source:
    content: Path | bytes
    is_onnx: bool

    def __str__(self) -> str:
        return repr(str(self.content)) if isinstance(self.content, Path) else "the model"

    def size(self) -> int:
        return self.content.stat().st_size if isinstance(self.content, Path) else len(self.content)

    def read(self) -> bytes:
        return _read(self.content, -1) if isinstance(self.content, Path) else self.content


def identify(model: Model) -> Source:
    content: Path | bytes
    if isinstance(model, str | os.PathLike):
        content = Path(model)
        head = _read(content, 64)
    else:
        try:
            content = model if isinstance(model, bytes) else memoryview(model).tobytes()
        except TypeError:
            raise InputError(f"model must be a path or bytes, not {type(model).__name__}") from None
        head = content[:64]

    is_engine = head[1:4] == _ENGINE_MAGIC
    source = Source(content, is_onnx=not is_engine)
    if not head:
        raise ModelError(f"{source} is empty")
    if head.startswith(_LFS_POINTER):
        raise ModelError(f"{source} is a Git LFS pointer; fetch the model with `git lfs pull`")
    named_onnx = isinstance(content, Path) and content.suffix.lower() == ".onnx"
    if not (is_engine or named_onnx or head.startswith(_ONNX_TAG)):
        raise ModelError(f"{source} is neither an ONNX model nor a TensorRT engine")
    return source


def _read(path: Path, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ModelError(f"cannot read the model {str(path)!r}: {reason}") from error

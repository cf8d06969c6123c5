"""Telling what kind of model a path or bytes hold, without loading any runtime."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from asynctrt.errors import InputError, ModelError

Model: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview

_LFS_POINTER = b"version https://git-lfs"
# A plan opens with one letter, which varies with the flavour and version, and then this.
_ENGINE_MAGIC = b"trt"
# Protobuf's tag for ModelProto's first field, ir_version.
_ONNX_TAG = b"\x08"
_HEAD = 64


class Stamp(NamedTuple):
    """It changes when a file is written or replaced."""

    inode: int
    modified: int
    size: int


WeightFiles: TypeAlias = Mapping[str, tuple[Path, Stamp | None]]


@dataclass(frozen=True)
class Source:
    content: Path | bytes
    is_onnx: bool
    offset: int = 0
    """Where the plan begins. Ultralytics puts a length and JSON before it."""
    metadata: dict[str, Any] = field(default_factory=dict)
    held: bytes | None = field(default=None, repr=False)
    """The file's bytes, if they are to be read only once."""
    has_steps: bool = False
    """Whether `held` is the model with its steps, and so no longer what the file has."""
    weight_files: WeightFiles | None = field(default=None, repr=False)
    """By the names that the model has for them, as they were when it was read."""

    def __str__(self) -> str:
        return repr(str(self.content)) if isinstance(self.content, Path) else "the model"

    @property
    def folder(self) -> Path:
        """Where an ONNX model's external weights are looked for."""
        return self.content.parent if isinstance(self.content, Path) else Path()

    def size(self) -> int:
        content = self.content if self.held is None else self.held
        return content.stat().st_size if isinstance(content, Path) else len(content)

    def read(self, size: int = -1) -> bytes:
        content = self.content if self.held is None else self.held
        if isinstance(content, bytes):
            return content[self.offset : None if size < 0 else self.offset + size]
        try:
            with content.open("rb") as file:
                if self.offset:
                    file.seek(self.offset)
                return file.read(size)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise ModelError(f"cannot read the model {self}: {reason}") from error


def identify(model: Model | Source, *, hold: bool = False) -> Source:
    """With `hold`, every reader gets the same bytes, even if the file is replaced meanwhile."""
    if isinstance(model, Source):
        return model
    content: Path | bytes
    if isinstance(model, str | os.PathLike):
        content = Path(model)
    else:
        try:
            content = model if isinstance(model, bytes) else memoryview(model).tobytes()
        except TypeError:
            raise InputError(f"model must be a path or bytes, not {type(model).__name__}") from None

    source = Source(content, is_onnx=False)
    if hold:
        source = replace(source, held=source.read())
    head = source.read(_HEAD)
    if not head:
        raise ModelError(f"{source} is empty")
    if head.startswith(_LFS_POINTER):
        raise ModelError(f"{source} is a Git LFS pointer; fetch the model with `git lfs pull`")
    if head[1:4] == _ENGINE_MAGIC:
        return source
    if head[4:6] in (b'{"', b"{}", b"{\n"):
        return _after_metadata(source, int.from_bytes(head[:4], "little"))
    named_onnx = isinstance(content, Path) and content.suffix.lower() == ".onnx"
    if not (named_onnx or head.startswith(_ONNX_TAG)):
        raise ModelError(f"{source} is neither an ONNX model nor a TensorRT engine")
    return replace(source, is_onnx=True)


def _after_metadata(whole: Source, length: int) -> Source:
    problem = f"{whole} opens like an Ultralytics engine, with {length} bytes of metadata, but"
    if 4 + length >= whole.size():
        raise ModelError(f"{problem} that length is impossible: it has {whole.size()} bytes in all")
    if replace(whole, offset=4 + length).read(_HEAD)[1:4] != _ENGINE_MAGIC:
        raise ModelError(f"{problem} no engine follows at that length")
    try:
        metadata = json.loads(whole.read(4 + length)[4:])
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{problem} they are not JSON: {error}") from None
    return replace(whole, offset=4 + length, metadata=metadata)

"""A model's file or bytes, read once, so that the graph that is planned is the one that is built.

ONNX Runtime and TensorRT's parser map external weights, and a mapped file that shrinks kills the
process. So neither is given the user's own files.
"""

import copy
import hashlib
import io
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from asynctrt.errors import ModelError
from asynctrt.findings import Findings
from asynctrt.graph import onnx_file
from asynctrt.graph.protobuf import with_weights_from, without_weights
from asynctrt.signature import Axes
from asynctrt.spec import FREE, DeclaredTensor

_LFS_POINTER = b"version https://git-lfs"
# An engine opens with one letter, which varies with the flavour and version, and then this.
_ENGINE_MAGIC = b"trt"
# Protobuf's tag for ModelProto's first field, ir_version.
_ONNX_TAG = b"\x08"
_HEAD = 64
_TEXT = 8  # TensorProto.STRING.


class WeightFile(NamedTuple):
    path: Path
    size: int
    stamp: tuple[int, int]
    """The inode and the time, which change when the file is replaced or written."""

    @classmethod
    def at(cls, path: Path) -> "WeightFile":
        try:
            status = path.stat()
        except OSError:
            return cls(path, 0, (0, 0))
        return cls(path, status.st_size, (status.st_ino, status.st_mtime_ns))


class Source:
    def __init__(self, content: Path | bytes) -> None:
        """ONNX is read now. An engine waits until its `data` is wanted."""
        self.path = content if isinstance(content, Path) else None
        self._content = content.absolute() if isinstance(content, Path) else content
        self._offset = 0  # Ultralytics puts a length and JSON before its engines.
        self.metadata: dict[str, Any] = {}
        self.weight_files: dict[str, WeightFile] = {}
        """By the names that the model has for them, as they were when it was read."""
        with self._opened() as file:
            self.is_onnx = self._identify(file)
        if self.is_onnx:
            self._read_outline(without_weights(self.data))
            self.metadata = {entry.key: entry.value for entry in self.outline.metadata_props}
            self.weight_files = {
                location: self._weight_file(location)
                for location in onnx_file.external_locations(self.outline)
            }

    def __str__(self) -> str:
        return repr(str(self.path)) if self.path else "the model"

    @cached_property
    def data(self) -> bytes:
        if isinstance(self._content, bytes):
            return self._content[self._offset :]
        with self._opened() as file:
            file.seek(self._offset)
            return file.read()

    @cached_property
    def digest(self) -> str:
        """Of all that the model consists of."""
        files = [file_digest(file.path) for file in self.weight_files.values()]
        return "".join([hashlib.sha256(self.data).hexdigest(), *files])

    @property
    def size(self) -> int:
        return len(self.data) + sum(file.size for file in self.weight_files.values())

    def tensors(
        self,
        findings: Findings = Findings(),
    ) -> tuple[list[DeclaredTensor], list[DeclaredTensor]]:
        """The inputs, and the outputs that have a type, once the findings' edits are made."""
        graph, edits, inputs, outputs = self.outline.graph, findings.edits, [], []
        sent = {*edits.optional, *(value.name for value in onnx_file.sent_inputs(self.outline))}
        for tensor in (onnx_file.declared(value) for value in graph.input if value.name in sent):
            if rank := edits.ranks.get(tensor.name):
                tensor = replace(tensor, shape=(FREE,) * rank, axis_names=("",) * rank)
            shape = Axes(edits.freed.get(tensor.name)).with_rows(tensor.shape, FREE)
            inputs.append(replace(tensor, shape=shape))
        for value in graph.output:
            kind = value.type.tensor_type.elem_type
            if classes := findings.metadata.get(f"{value.name}.classes"):
                outputs.append(
                    DeclaredTensor(value.name, np.dtype("float32"), (FREE, len(classes)))
                )
            elif (kind or onnx_file.is_a_container(value)) and not (edits.unzips and kind == _TEXT):
                outputs.append(onnx_file.declared(value))
        return inputs, outputs

    def with_outline(self, outline: bytes) -> "Source":
        """The same weights in an edited graph, which has kept their names. Empty is no edit."""
        if not outline:
            return self
        edited = copy.copy(self)
        vars(edited).pop("digest", None)
        edited.data = with_weights_from(self.data, outline)
        edited._read_outline(without_weights(outline))
        return edited

    def parsed(self, *, with_external: bool = False) -> Any:
        """The whole model. ONNX's own loader would refuse the Hugging Face cache's links."""
        model = onnx_file.parse(self.data, self)
        for tensor in onnx_file.external_tensors(model) if with_external else ():
            place = {entry.key: entry.value for entry in tensor.external_data}
            try:
                with self.weight_files[place["location"]].path.open("rb") as file:
                    file.seek(int(place.get("offset", 0)))
                    tensor.raw_data = weights = file.read(length := int(place.get("length", -1)))
                if len(weights) < length:
                    raise ValueError(f"{place['location']!r} is cut short")
            except (KeyError, OSError, ValueError) as error:
                raise ModelError(f"cannot read the external weights of {self}: {error}") from None
            tensor.data_location = tensor.DEFAULT
            del tensor.external_data[:]
        return model

    def check_unchanged(self) -> None:
        """After the weights have been read: they might be a mixture, or belong to another graph."""
        for file in self.weight_files.values():
            if WeightFile.at(file.path) != file:
                raise ModelError(
                    f"{str(file.path)!r} has changed since {self} was first read; open it again "
                    "once its files are whole"
                )

    @contextmanager
    def private_copy(self, data: bytes) -> Iterator[Path]:
        """The path of `data` in a temporary folder, beside copies of the external weights."""
        with ExitStack() as stack:
            try:
                made = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
                folder = Path(stack.enter_context(made))
                for location, file in self.weight_files.items():
                    (folder / location).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(file.path, folder / location)
                (model := folder / f"{folder.name}.onnx").write_bytes(data)
            except OSError as error:
                raise ModelError(
                    f"cannot copy the weights of {self} to a temporary folder, which TMPDIR "
                    f"chooses: {error}"
                ) from None
            yield model

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        content = self._content
        try:
            with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
                yield file
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise ModelError(f"cannot read the model {self}: {reason}") from error

    def _identify(self, file: IO[bytes]) -> bool:
        """Whether it is ONNX."""
        if not (head := file.read(_HEAD)):
            raise ModelError(f"{self} is empty")
        if head.startswith(_LFS_POINTER):
            raise ModelError(f"{self} is a Git LFS pointer; fetch the model with `git lfs pull`")
        if head[1:4] == _ENGINE_MAGIC:
            return False
        if head[4:6] in (b'{"', b"{}", b"{\n"):
            self._read_metadata(file, int.from_bytes(head[:4], "little"))
            return False
        if not (head.startswith(_ONNX_TAG) or (self.path and self.path.suffix.lower() == ".onnx")):
            raise ModelError(f"{self} is neither an ONNX model nor a TensorRT engine")
        return True

    def _read_metadata(self, file: IO[bytes], length: int) -> None:
        problem = f"{self} opens like an Ultralytics engine, with {length} bytes of metadata, but"
        self._offset = 4 + length
        if self._offset >= (size := file.seek(0, os.SEEK_END)):
            raise ModelError(f"{problem} that length is impossible: it has {size} bytes in all")
        file.seek(self._offset)
        if file.read(_HEAD)[1:4] != _ENGINE_MAGIC:
            raise ModelError(f"{problem} no engine follows at that length")
        file.seek(4)
        try:
            self.metadata = json.loads(file.read(length))
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{problem} they are not JSON: {error}") from None

    def _read_outline(self, slim: bytes) -> None:
        self.outline_digest = hashlib.sha256(slim).hexdigest()
        self.outline: Any = onnx_file.parse(slim, self)
        """The graph without its large weights. Nothing may change it."""

    def _weight_file(self, location: str) -> WeightFile:
        if Path(location).anchor or Path(os.path.normpath(location)).parts[:1] == ("..",):
            raise ModelError(f"{self} keeps weights in {location!r}, which is outside its folder")
        if not (path := (self.path.parent if self.path else Path()) / location).is_file():
            advice = "" if self.path else "; pass the model as a path"
            raise ModelError(f"{self} keeps weights in {str(path)!r}, which is missing{advice}")
        return WeightFile.at(path.absolute())


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    except OSError as error:
        raise ModelError(f"cannot read {str(path)!r}: {error.strerror}") from error
    return digest.hexdigest()

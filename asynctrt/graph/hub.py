"""A model's files, in a folder or on Hugging Face's hub."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from asynctrt.errors import InputError, ModelError
from asynctrt.graph import onnx_file
from asynctrt.graph.protobuf import without_weights

# A path makes one slash of the two.
_ADDRESS = re.compile(r"hf:[/\\]+([^/\\]+)[/\\]([^/\\@]+)(?:@([^/\\]+))?(?:[/\\](.*))?")


@dataclass(frozen=True)
class Files:
    """One folder's. Those on the hub are downloaded as they are asked for."""

    folder: Path
    """On the hub, within the repository."""
    repository: str = ""
    revision: str | None = None

    @classmethod
    def at(cls, address: str) -> "Files":
        if not address.startswith("hf:"):
            return cls(Path(address))
        if not (found := _ADDRESS.fullmatch(address)):
            raise InputError(f"{address!r} is not like hf://org/name[@revision][/file.onnx]")
        owner, name, revision, inner = found.groups()
        return cls(Path(inner or ""), f"{owner}/{name}", revision)

    def __str__(self) -> str:
        inner = PurePosixPath(self.repository, self.folder.as_posix())
        return repr(f"hf://{inner}" if self.repository else str(self.folder))

    def inner(self, name: str) -> "Files":
        if Path(name).anchor or ".." in Path(name).parts:
            raise ModelError(f"{self} names {name!r}, which is outside its folder")
        return replace(self, folder=self.folder / name)

    def find(self, name: str) -> Path | None:
        """An ONNX file comes with those that hold its weights."""
        if not self.repository:
            return path if (path := self.folder / name).is_file() else None
        hub, inner = self._hub(), (self.folder / name).as_posix()
        try:
            path = Path(hub.hf_hub_download(self.repository, inner, revision=self.revision))
        except Exception as error:  # The hub's errors have no class in common.
            is_absent = isinstance(error, hub.errors.EntryNotFoundError)
            if is_absent and not isinstance(error, hub.errors.LocalEntryNotFoundError):
                return None
            if self._lacks(inner):
                return None
            raise ModelError(f"cannot download {name!r} of {self}: {error}") from None
        if path.suffix.lower() == ".onnx":
            outline = onnx_file.parse(without_weights(path.read_bytes()), self)
            for location in onnx_file.external_locations(outline):
                self.inner(str(Path(name).parent)).need(location)
        return path

    def need(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            raise ModelError(f"{self} has no {name}")
        return path

    def _lacks(self, name: str) -> bool:
        """A mirror may answer otherwise than the hub for a file that is not there."""
        try:
            return name not in self._hub().list_repo_files(self.repository, revision=self.revision)
        except Exception:
            return False

    def _hub(self) -> Any:
        return onnx_file.require("huggingface_hub", "a model on the hub", "hub")


def as_folder(model: object) -> Files | None:
    """If it names a folder, or one on the hub."""
    if not isinstance(model, str | os.PathLike):
        return None
    files = Files.at(os.fspath(model))
    return (
        files if (not files.folder.suffix if files.repository else files.folder.is_dir()) else None
    )

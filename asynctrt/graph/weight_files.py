"""An ONNX model's external weights, which someone may overwrite at any moment.

ONNX Runtime and TensorRT's parser map such files, and a mapped file that shrinks kills the process.
So neither is given the user's own.
"""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from asynctrt.errors import DeviceError, ModelError
from asynctrt.graph import onnx_file
from asynctrt.graph.source import Source, Stamp


def held(source: Source) -> Source:
    """ONNX is read once, so that the graph that is studied is the one that is built. The state of
    its weights' files is noted, for `check_unchanged`."""
    if not source.is_onnx or source.weight_files is not None:
        return source
    data = source.read()
    try:
        files = onnx_file.external_locations(source, onnx_file.outline(source, data))
    except (onnx_file.NotOnnx, DeviceError):  # The runtime has its own words, and needs no `onnx`.
        files = {}
    stamped = {location: (path, stamp(path)) for location, path in files.items()}
    return replace(source, held=data, weight_files=stamped)


def stamp(path: Path) -> Stamp | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return Stamp(status.st_ino, status.st_mtime_ns, status.st_size)


def total_size(source: Source) -> int:
    stamps = (own for _, own in (source.weight_files or {}).values())
    return source.size() + sum(own.size for own in stamps if own)


def check_unchanged(source: Source) -> None:
    """After they have been read: they might be a mixture, or belong to another graph."""
    for path, earlier in (source.weight_files or {}).values():
        if stamp(path) != earlier:
            raise ModelError(
                f"{str(path)!r} has changed since {source} was first read; open it again once its "
                "files are whole"
            )


@contextmanager
def private_copy(source: Source, data: bytes) -> Iterator[Path | None]:
    """The path of `data` in a temporary folder with the weights, if the source has any."""
    if not source.weight_files:
        yield source.content if isinstance(source.content, Path) else None
        return
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            for location, (path, _) in source.weight_files.items():
                (copy := Path(folder, location)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)
            (model := Path(folder, f"{Path(folder).name}.onnx")).write_bytes(data)
        except OSError as error:
            raise ModelError(
                f"cannot copy the weights of {source} to a temporary folder, which TMPDIR chooses: "
                f"{error}"
            ) from None
        yield model

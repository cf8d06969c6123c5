"""Where models lie: files named on the command line, and the folders of a Triton repository."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from asynctrt import InputError, ModelError
from asynctrt.server.models.config import (
    ENSEMBLE,
    FILE_NAMES,
    ONNX,
    PLAN,
    PYTHON,
    TORCH,
    Config,
    inside,
    read_config,
)

_VERSION = re.compile("0|[1-9][0-9]*")


@dataclass(frozen=True)
class Version:
    """Two are equal if nothing that they are read from has changed."""

    number: str
    path: Path
    platform: str
    config: Config
    size: int
    """The bytes of its files."""
    stamp: tuple[object, ...]

    @property
    def is_hosted(self) -> bool:
        return self.platform in (PYTHON, ENSEMBLE)


class Sources:
    def __init__(self, named: Sequence[tuple[str, Path]], folder: Path | None) -> None:
        """A file with no name is named after itself."""
        self.folder, self._files, files = folder, dict[str, Path](), [path for _, path in named]
        for given, path in named:
            if (name := _name(given) or _named_after(path)) in self._files:
                raise InputError(f"two models would be named {name!r}; write one as NAME=SOURCE")
            self._files[name] = path
        if folder is not None and not folder.is_dir():
            raise InputError(f"the model repository {str(folder)!r} is not a folder")
        others = (own for own in files if own.is_dir() and not any(own.glob("*config*.json")))
        if (inner := next(others, None)) is not None:
            raise InputError(
                f"{str(inner)!r} is no model; name a repository with --model-repository"
            )

    def paths(self) -> dict[str, Path]:
        """A client's name is only ever looked up in this, and never joined to a path."""
        inner = sorted(self.folder.iterdir()) if self.folder else ()
        return {_name(p.name): p for p in inner if p.is_dir() and p.name[0] != "."} | self._files

    def versions(self, path: Path, given: str = "") -> list[Version]:
        """Those that the version policy chooses, in rising order. `given` is a config."""
        try:
            if path in self._files.values():
                if given:
                    raise ModelError("only a model in the repository can be given a config")
                is_whole = _is_a_text_model(path)
                platform = ONNX if is_whole or path.suffix.lower() in (".onnx", ".pt2") else PLAN
                files = [] if _is_on_the_hub(path) else sorted(path.rglob("*")) or [path]
                return [_version("1", path, platform, Config(), files)]
            config = read_config(path, given)
            return [_in_folder(path / str(n), config) for n in _chosen(path, config)]
        except OSError as error:
            raise ModelError(f"cannot read {error.filename or path}: {error.strerror}") from None


def _is_on_the_hub(path: Path) -> bool:
    return path.parts[:1] == ("hf:",)


def _is_a_text_model(path: Path) -> bool:
    return len(path.parts) == 3 if _is_on_the_hub(path) else path.is_dir()


def _named_after(path: Path) -> str:
    if not _is_a_text_model(path):
        return _name(path.stem)
    return _name(path.name.partition("@")[0] if _is_on_the_hub(path) else path.resolve().name)


def _name(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _chosen(folder: Path, config: Config) -> list[int]:
    found = sorted(
        int(p.name) for p in folder.iterdir() if _VERSION.fullmatch(p.name) and p.is_dir()
    )
    policy = config.message.version_policy
    if policy.HasField("specific"):
        if missing := set(policy.specific.versions).difference(found):
            raise ModelError(f"version_policy names version {min(missing)}, which {folder} lacks")
        found = [number for number in found if number in policy.specific.versions]
    elif not policy.HasField("all"):
        found = found[-(policy.latest.num_versions or 1) :]
    if not found and config.platform == ENSEMBLE:  # git keeps no empty folder.
        return [1]
    if not found:
        raise ModelError(f"{folder} has no version to serve, such as 1/model.onnx or 1/model.plan")
    return found


def _in_folder(folder: Path, config: Config) -> Version:
    if config.platform == ENSEMBLE:
        return _version(folder.name, folder, ENSEMBLE, config, [])
    if name := config.message.default_model_filename:
        by_suffix = {".onnx": ONNX, ".pt": TORCH, ".pt2": TORCH}.get(Path(name).suffix.lower())
        names = {name: config.platform or by_suffix or PLAN}
    else:
        kinds = [own for own in FILE_NAMES if config.platform in ("", own)]
        names = {name: kind for kind in kinds for name in FILE_NAMES[kind]}
    for name, platform in names.items():
        if (path := inside(folder, name)).exists():
            # Triton keeps ONNX with external weights in a folder of the file's name.
            path = path / FILE_NAMES[ONNX][0] if path.is_dir() else path
            files = (own for own in folder.rglob("*") if "__pycache__" not in own.parts)
            return _version(
                folder.name, path, platform, config, sorted(filter(Path.is_file, files))
            )
    raise ModelError(f"{folder} has no {' or '.join(names)}")


def _version(number: str, path: Path, platform: str, config: Config, files: list[Path]) -> Version:
    found = [own.stat() for own in files]
    stamp = tuple((own.st_ino, own.st_size, own.st_mtime_ns) for own in found)
    return Version(number, path, platform, config, sum(own.st_size for own in found), stamp)

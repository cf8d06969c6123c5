"""Reading a config.pbtxt, and sorting its fields into honoured, refused and ignored."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from google.protobuf import text_format

from asynctrt import ModelError
from asynctrt.server import schema

FILE_NAME = "config.pbtxt"
ONNX, PLAN = "onnxruntime_onnx", "tensorrt_plan"
BACKENDS = {ONNX: "onnxruntime", PLAN: "tensorrt"}

_LARGEST_FILE = 16 << 20
# A name stands for all the fields below it, unless a longer name says otherwise.
_HONOURED = {
    *("name", "platform", "backend", "version_policy", "max_batch_size", "input", "output"),
    *("default_model_filename", "dynamic_batching", "sequence_batching", "parameters.metadata"),
    *(f"instance_group.{name}" for name in ("name", "kind", "count", "gpus")),
}
_IGNORED = {
    "dynamic_batching.priority_queue_policy",
    "sequence_batching.direct.minimum_slot_utilization",
    *(
        f"{scheduler}.{name}"
        for scheduler in (
            "dynamic_batching",
            "sequence_batching.direct",
            "sequence_batching.oldest",
        )
        for name in ("preferred_batch_size", "max_queue_delay_microseconds")
    ),
}
_CHANGE_ANSWERS = {
    *("ensemble_scheduling", "batch_input", "batch_output", "cc_model_filenames", "runtime"),
    *("model_operations", "model_repository_agents", "model_transaction_policy.decoupled"),
    *(
        "input.allow_ragged_batch",
        "input.is_non_linear_format_io",
        "output.is_non_linear_format_io",
    ),
    "sequence_batching.iterative_sequence",
}


@dataclass(frozen=True)
class Config:
    """A model with no file has the empty one."""

    message: Any = field(default_factory=schema.ModelConfig)
    labels: dict[str, list[str]] = field(default_factory=dict)
    initial_states: dict[str, bytes] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()
    is_in_a_repository: bool = False

    @property
    def platform(self) -> str:
        by_backend = {backend: platform for platform, backend in BACKENDS.items()}
        return str(self.message.platform or by_backend.get(self.message.backend, ""))


def read_config(folder: Path) -> Config:
    if not (path := folder / FILE_NAME).exists():
        return Config(is_in_a_repository=True)
    message = schema.ModelConfig()
    try:
        text_format.Parse(_text(path), message)
    except text_format.ParseError as error:
        cause = str(error).partition(" : ")[2] or error
        raise ModelError(f"{path}, line {error.GetLine()}: {cause}") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path}: {error}") from None
    ignored = _check_fields(message, path)
    labels = {
        output.name: _text(inside(folder, output.label_filename)).removesuffix("\n").split("\n")
        for output in message.output
        if output.label_filename
    }
    states = {
        state.input_name: inside(folder / "initial_state", initial.data_file).read_bytes()
        for state in message.sequence_batching.state
        for initial in state.initial_state
        if initial.data_file
    }
    return Config(message, labels, states, ignored, is_in_a_repository=True)


def inside(folder: Path, name: str) -> Path:
    if (relative := PurePosixPath(name)).is_absolute() or ".." in relative.parts or "\0" in name:
        raise ModelError(f"{FILE_NAME} names {name!r}, which is outside {folder}")
    return folder / relative


def _text(path: Path) -> str:
    if path.stat().st_size > _LARGEST_FILE:
        raise ModelError(f"{path} is over the limit of {_LARGEST_FILE:,} bytes")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ModelError(
            f"{path}, line {line}: this is not UTF-8; save the file as UTF-8"
        ) from None


def _check_fields(message: Any, path: Path) -> tuple[str, ...]:
    """Returns the fields that have no effect."""
    if message.name not in ("", path.parent.name):
        raise ModelError(f"{path}: name {message.name!r} is not that of its folder")
    for name, known in (("platform", BACKENDS), ("backend", BACKENDS.values())):
        if (value := getattr(message, name)) and value not in known:
            raise ModelError(f"{path}: {name} {value!r} is not supported; only {list(known)} are")
    if message.max_batch_size < 0:
        raise ModelError(f"{path}: max_batch_size is negative")
    refused, ignored = set(_CHANGE_ANSWERS), []
    if message.max_batch_size:  # Triton then puts the batch's size in front of the values.
        refused |= {"input.is_shape_tensor", "output.is_shape_tensor"}
    for names in dict.fromkeys(_fields(message)):
        prefixes = [".".join(names[:end]) for end in range(1, len(names) + 1)]
        if found := refused.intersection(prefixes):
            raise ModelError(
                f"{path}: {found.pop()} is not supported, and would change the answers"
            )
        if found := _IGNORED.intersection(prefixes):
            ignored.append(found.pop())
        elif _HONOURED.isdisjoint(prefixes):
            ignored.append(
                ".".join(names[: 2 if names[0] in ("instance_group", "parameters") else 1])
            )
    return tuple(dict.fromkeys(ignored))


def _fields(message: Any) -> Iterator[tuple[str, ...]]:
    """The path to each value that is set. A map's key is a part of it."""
    for own, value in message.ListFields():
        if own.enum_type and value not in own.enum_type.values_by_number:
            raise ModelError(f"{FILE_NAME}: {value} is not a value of {own.name}")
        if own.message_type is None:
            yield (own.name,)
        elif own.message_type.GetOptions().map_entry:
            yield from ((own.name, str(key)) for key in sorted(value))
        else:
            for inner in value if own.is_repeated else [value]:
                yield from ((own.name, *rest) for rest in _fields(inner))

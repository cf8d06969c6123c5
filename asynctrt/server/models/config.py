"""Reading a config.pbtxt, and sorting its fields into honoured, refused and ignored."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from google.protobuf import json_format, text_format

from asynctrt import ModelError
from asynctrt.server import schema
from asynctrt.server.calls import TEXT

FILE_NAME = "config.pbtxt"
ONNX, PLAN, TORCH = "onnxruntime_onnx", "tensorrt_plan", "pytorch_libtorch"
PYTHON, ENSEMBLE = "python", "ensemble"
BACKENDS = {ONNX: "onnxruntime", PLAN: "tensorrt", TORCH: "pytorch", PYTHON: "python", ENSEMBLE: ""}
FILE_NAMES = {
    ONNX: ("model.onnx",),
    PLAN: ("model.plan",),
    TORCH: ("model.pt", "model.pt2"),
    PYTHON: ("model.py",),
}

_LARGEST_FILE = 16 << 20
# A name stands for all the fields below it, unless a longer name says otherwise.
_HONOURED = {
    *("name", "platform", "backend", "version_policy", "max_batch_size", "input", "output"),
    *("default_model_filename", "dynamic_batching", "sequence_batching", "parameters.metadata"),
    *("model_warmup", "ensemble_scheduling.step", "model_transaction_policy"),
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
_FOR_PYTHON = {
    *("parameters", "input.allow_ragged_batch", "model_transaction_policy.decoupled"),
    *(name for name in _IGNORED if name.endswith(("batch_size", "microseconds"))),
}
_CHANGE_ANSWERS = {
    *("batch_input", "batch_output", "cc_model_filenames", "runtime"),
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
    samples: dict[str, bytes] = field(default_factory=dict)
    """The files for its warm-up."""

    @property
    def platform(self) -> str:
        return _platform(self.message)


def read_config(folder: Path, given: str = "") -> Config:
    """JSON that is `given` takes the place of the file."""
    path, message = folder / FILE_NAME, schema.ModelConfig()
    try:
        if given:
            json_format.Parse(given, message)
        elif path.exists():
            text_format.Parse(_text(path), message)
    except text_format.ParseError as error:
        cause = str(error).partition(" : ")[2] or error
        raise ModelError(f"{path}, line {error.GetLine()}: {cause}") from None
    except (ValueError, RecursionError, json_format.ParseError) as error:
        raise ModelError(f"{'the config in the request' if given else path}: {error}") from None
    if not _platform(message) and _has_only_python(folder, message.default_model_filename):
        message.backend = PYTHON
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
    files = {own.input_data_file for warm in message.model_warmup for own in warm.inputs.values()}
    samples = {name: inside(folder / "warmup", name).read_bytes() for name in files if name}
    return Config(message, labels, states, ignored, True, samples)


def datatype_of(code: int) -> str:
    name = str(schema.DATA_TYPES.values_by_number[code].name)
    return name.removeprefix("TYPE_").replace("STRING", TEXT)


def as_plain(message: Any) -> dict[str, Any]:
    """Triton's JSON has every default, and unlike protobuf's, writes 64-bit integers as numbers."""

    def value_of(own: Any, value: Any) -> Any:
        if own.message_type:
            return as_plain(value)
        return own.enum_type.values_by_number[value].name if own.enum_type else value

    found: dict[str, Any] = {}
    for own in message.DESCRIPTOR.fields:
        value = getattr(message, own.name)
        if own.message_type and own.message_type.GetOptions().map_entry:
            inner = own.message_type.fields_by_name["value"]
            found[own.name] = {str(key): value_of(inner, item) for key, item in value.items()}
        elif own.is_repeated:
            found[own.name] = [value_of(own, item) for item in value]
        elif not own.has_presence or message.HasField(own.name):
            found[own.name] = value_of(own, value)
    return found


def _platform(message: Any) -> str:
    if message.HasField("ensemble_scheduling"):
        return ENSEMBLE
    by_backend = {backend: platform for platform, backend in BACKENDS.items() if backend}
    return str(by_backend.get(message.backend) or message.platform)


def _has_only_python(folder: Path, name: str) -> bool:
    if name:
        return name.endswith(".py")
    kinds = FILE_NAMES.items()
    return [kind for kind, own in kinds if any(any(folder.glob(f"*/{n}")) for n in own)] == [PYTHON]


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
    backends = list(filter(None, BACKENDS.values()))
    for name, known in (("platform", list(BACKENDS)), ("backend", backends)):
        if (value := getattr(message, name)) and value not in known:
            raise ModelError(f"{path}: {name} {value!r} is not supported; only {known} are")
    if message.max_batch_size < 0:
        raise ModelError(f"{path}: max_batch_size is negative")
    more = _FOR_PYTHON if _platform(message) in (PYTHON, ENSEMBLE) else set()
    refused, ignored = _CHANGE_ANSWERS - more, []
    if more and "EXECUTION_ENV_PATH" in message.parameters:
        ignored.append("parameters.EXECUTION_ENV_PATH")
    if message.max_batch_size:  # Triton then puts the batch's size in front of the values.
        refused |= {"input.is_shape_tensor", "output.is_shape_tensor"}
    for names in dict.fromkeys(_fields(message)):
        prefixes = [".".join(names[:end]) for end in range(1, len(names) + 1)]
        if found := refused.intersection(prefixes):
            raise ModelError(
                f"{path}: {found.pop()} is not supported, and would change the answers"
            )
        if found := (_IGNORED - more).intersection(prefixes):
            ignored.append(found.pop())
        elif (_HONOURED | more).isdisjoint(prefixes):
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

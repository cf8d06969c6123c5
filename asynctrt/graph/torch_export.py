"""ONNX from torch's modules and programs, exported once and then found in the cache."""

import hashlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import CodeType
from typing import Any

from asynctrt.cache import Cache, entry_name
from asynctrt.errors import AsyncTRTError, InputError, ModelError
from asynctrt.graph import onnx_file
from asynctrt.graph.source import file_digest
from asynctrt.spec import ShapeRange, matched

_RULES = 1  # Raise this when the same module would be exported otherwise.
_PURPOSE = "opening a model from torch"
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def from_file(path: Path, cache: Cache | None) -> bytes:
    def export() -> bytes:
        with failing(f"cannot load {str(path)!r}"):
            program = library().export.load(path)
        return from_program(program)

    return cached(cache, export, file_digest(path))


def from_program(program: Any, *example: Any, **settings: Any) -> bytes:
    onnx_file.require("onnxscript", _PURPOSE, "torch")
    with failing("torch cannot export the model"):
        exported = library().onnx.export(program, *example, dynamo=True, verbose=False, **settings)
    return onnx_file.serialize(exported.model_proto, "a model from torch")


def from_module(
    module: Any, example: Any, ranges: Sequence[Mapping[str, ShapeRange]], cache: Cache | None
) -> bytes:
    """It is exported as in evaluation, and is left in the mode that it had."""
    if example is None:
        raise InputError("a torch module needs example=, with inputs that it can be called on")
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        called, inputs = _flattened(module, example)
        with failing("the module cannot be called on example="), library().no_grad():
            outputs = called.named(*inputs.values())
        free = _free_axes(inputs, ranges)
        # Its answer is in the key too, since it may call code that nothing here can see.
        key = _fingerprint(module), _digest(inputs), _digest(outputs), free
        return cached(cache, lambda: _exported(called, inputs, list(outputs), free), *key)
    finally:
        for part, mode in modes.items():
            part.training = mode


def library() -> Any:
    return onnx_file.require("torch", _PURPOSE, "torch")


@contextmanager
def failing(problem: str) -> Iterator[None]:
    try:
        yield
    except AsyncTRTError:
        raise
    except Exception as error:  # The user's own code may raise anything.
        raise ModelError(f"{problem}: {error}") from error


def cached(cache: Cache | None, export: Callable[[], bytes], *key: object) -> bytes:
    name = entry_name("export", _RULES, str(library().__version__), *key)
    if cache and (entry := cache.read(name)):
        return entry[1]
    data = export()
    if cache:
        cache.write(name, {}, data)
    return data


def _flattened(module: Any, example: Any) -> tuple[Any, dict[str, Any]]:
    """A module from tensors to a tuple of them; and the example, by the names of its inputs."""
    torch, is_named = library(), isinstance(example, Mapping)
    if not is_named:
        values = example if isinstance(example, tuple | list) else [example]
        parameters = inspect.signature(module.forward).parameters.values()
        names = [own.name for own in parameters if own.kind <= own.POSITIONAL_OR_KEYWORD]
        names += (f"input_{number}" for number in range(len(names), len(values)))
        example = dict(zip(names, values, strict=False))
    device = next((own.device for own in (*module.parameters(), *module.buffers())), None)
    try:
        inputs = {name: torch.as_tensor(value, device=device) for name, value in example.items()}
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"example must hold tensors or arrays: {error}") from None

    class Flat(torch.nn.Module):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.module = module

        def named(self, *tensors: Any) -> dict[str, Any]:
            given = dict(zip(inputs, tensors, strict=True))
            return dict(_named("output", module(**given) if is_named else module(*tensors)))

        def forward(self, *tensors: Any) -> tuple[Any, ...]:
            return tuple(self.named(*tensors).values())

    return Flat().eval(), inputs


def _named(name: str, result: Any) -> Iterator[tuple[str, Any]]:
    """The tensors in it. A mapping's keys, or a named tuple's, become their names."""
    result = result._asdict() if hasattr(result, "_asdict") else result
    if isinstance(result, Mapping):
        for key, value in result.items():
            yield from _named(str(key) if name == "output" else f"{name}.{key}", value)
    elif isinstance(result, tuple | list):
        for number, value in enumerate(result):
            yield from _named(f"{name}_{number}", value)
    elif library().is_tensor(result):
        yield name, result


def _free_axes(
    inputs: Mapping[str, Any], ranges: Sequence[Mapping[str, ShapeRange]]
) -> list[list[int]]:
    """For each input, those besides the first that `shapes=` frees."""
    given = [matched("shapes=", own, list(inputs), "inputs") for own in ranges]
    ends = {
        n: [end for own in given if n in own for end in (own[n].min, own[n].max)] for n in inputs
    }
    return [
        [
            axis
            for axis in range(1, tensor.ndim)
            if any(e[axis : axis + 1] != tuple(tensor.shape)[axis : axis + 1] for e in ends[name])
        ]
        for name, tensor in inputs.items()
    ]


def _exported(
    called: Any, inputs: Mapping[str, Any], outputs: list[str], free: list[list[int]]
) -> bytes:
    """torch takes a length of 1 for a fixed one, so it is shown two of each."""
    torch = library()

    def export(axes: list[list[int]]) -> bytes:
        shown = []
        for tensor, own in zip(inputs.values(), axes, strict=True):
            for axis in own:
                tensor = torch.cat([tensor] * (1 + (tensor.shape[axis] == 1)), axis)
            shown.append(tensor)
        dynamic = tuple({n: f"axis_{n}" if n else "batch" for n in own} for own in axes)
        names = {"input_names": list(inputs), "output_names": outputs}
        return from_program(
            called, tuple(shown), dynamic_shapes=(dynamic,) if any(axes) else None, **names
        )

    rows = next((len(tensor) for tensor in inputs.values() if tensor.ndim), None)
    has_rows = [tensor.shape[:1] == (rows,) for tensor in inputs.values()]
    try:
        return export([[0] * has + own for has, own in zip(has_rows, free, strict=True)])
    except ModelError:  # Its code may fix the first axis.
        return export(free)


def _fingerprint(module: Any) -> str:
    """Its weights, its settings and its code."""
    digest, kinds = hashlib.sha256(), dict[type, None]()
    for name, part in module.named_modules():
        settings = {key: own for key, own in vars(part).items() if key[0] != "_"}
        tensors = {key: own for key, own in settings.items() if library().is_tensor(own)}
        text = repr(
            [(k, sorted(map(repr, v)) if isinstance(v, set) else v) for k, v in settings.items()]
        )
        digest.update(_ADDRESS.sub("", f"{name} {type(part)} {text} {_digest(tensors)}").encode())
        kinds |= dict.fromkeys(type(part).__mro__)
    for kind in (kind for kind in kinds if not kind.__module__.startswith("torch.")):
        for member in vars(kind).values():
            if inspect.isfunction(member):
                digest.update(_code(inspect.unwrap(member).__code__))
    weights = dict(module.named_parameters()) | dict(module.named_buffers())
    return digest.hexdigest() + _digest(weights)


def _code(code: CodeType) -> bytes:
    constants = (
        _code(c)
        if isinstance(c, CodeType)
        else sorted(map(repr, c))
        if isinstance(c, frozenset)
        else c
        for c in code.co_consts
    )
    return code.co_code + repr([code.co_names, *constants]).encode()


def _digest(tensors: Mapping[str, Any]) -> str:
    digest = hashlib.sha256()
    for name, tensor in tensors.items():
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(library().uint8).numpy())
    return digest.hexdigest()

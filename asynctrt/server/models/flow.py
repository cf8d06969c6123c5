"""An ensemble's steps, checked against its models and put in an order in which they can run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple, TypeAlias

from asynctrt import ModelError
from asynctrt.server.models.config import datatype_of
from asynctrt.server.models.interface import Port, agree
from asynctrt.server.models.served import ServedModel

Member: TypeAlias = tuple[str, str]
"""A name and a version, which is empty for the newest."""


@dataclass(eq=False)
class Step:
    member: Member
    inputs: dict[str, str]
    """For each of the model's names, the ensemble's."""
    outputs: dict[str, str]
    is_decoupled: bool
    after: set["Step"] = field(default_factory=set)
    """Every step that it depends on, however remotely."""
    is_alone: bool = False
    """Whether every other step is either before it or after it."""
    keeps: list[str] = field(default_factory=list)
    """The outputs that only engines on its own GPU read."""

    def __post_init__(self) -> None:
        self.wanted = dict.fromkeys(self.outputs, 0)


class _End(NamedTuple):
    """Where a tensor is made or read."""

    name: str
    port: Port
    has_rows: bool
    step: Step | None


def members_of(config: Any) -> list[Member]:
    return [
        (own.model_name, str(own.model_version) if own.model_version > 0 else "")
        for own in config.ensemble_scheduling.step
    ]


def plan(config: Any, members: Mapping[Member, ServedModel]) -> list[Step]:
    made = dict(_own_ends(config, "input"))
    read, steps = list(_own_ends(config, "output")), []
    for member, own in zip(members_of(config), config.ensemble_scheduling.step, strict=True):
        model = members[member]
        is_decoupled = model.config.message.model_transaction_policy.decoupled
        steps.append(step := Step(member, dict(own.input_map), dict(own.output_map), is_decoupled))
        _check_model(model, step, config.max_batch_size)
        read += _ends(model, step, "input")
        for tensor, end in _ends(model, step, "output"):
            if (first := made.setdefault(tensor, end)) is not end:
                raise ModelError(f"tensor {tensor!r} is both {first.name} and {end.name}")
    if not steps or not config.output:
        raise ModelError("an ensemble needs steps and outputs")
    for tensor, end in read:
        if (source := made.get(tensor)) is None:
            raise ModelError(f"nothing makes tensor {tensor!r}, which is {end.name}")
        _check_match(tensor, source, end)
        if end.step and source.step:
            end.step.after.add(source.step)
    for step in steps:
        for name, tensor in step.outputs.items():
            gpus = {end.step and members[end.step.member].gpu for own, end in read if own == tensor}
            if gpus == {members[step.member].gpu or "none"} and _suits_a_gpu(made[tensor].port):
                step.keeps.append(name)
    return _in_order(steps)


def _in_order(steps: list[Step]) -> list[Step]:
    try:
        ordered = list(TopologicalSorter({step: step.after for step in steps}).static_order())
    except CycleError as error:
        cycle = " -> ".join(step.member[0] for step in error.args[1])
        raise ModelError(f"its steps form a cycle: {cycle}") from None
    last: Step | None = None
    for step in ordered:
        step.after = step.after.union(*(own.after for own in step.after))
        if step.is_decoupled and last is not None and last not in step.after:
            names = f"{last.member[0]!r} and {step.member[0]!r}"
            raise ModelError(f"{names} are both decoupled, so one must follow the other")
        last = step if step.is_decoupled else last
    for step in ordered:
        step.is_alone = all(
            own in step.after or step in own.after or own is step for own in ordered
        )
    return ordered


def _own_ends(config: Any, kind: str) -> Iterable[tuple[str, _End]]:
    has_rows = bool(config.max_batch_size)
    for own in getattr(config, kind):
        dims = own.reshape.shape if own.HasField("reshape") else own.dims
        port = Port(datatype_of(own.data_type), (*[-1] * has_rows, *dims))
        yield own.name, _End(f"the ensemble's {kind}", port, has_rows, None)


def _ends(model: ServedModel, step: Step, kind: str) -> Iterable[tuple[str, _End]]:
    ports = getattr(model.interface, f"{kind}s")
    for name, tensor in getattr(step, f"{kind}s").items():
        if name not in ports:
            raise ModelError(f"{model.name!r} has no {kind} {name!r}; it has {list(ports)}")
        where = f"{kind} {name!r} of {model.name!r}"
        yield tensor, _End(where, ports[name], bool(model.interface.max_rows), step)


def _check_model(model: ServedModel, step: Step, rows: int) -> None:
    config = model.config.message
    if 0 < config.max_batch_size < rows:
        problem = f"max_batch_size is {rows}, but that of {model.name!r} is {config.max_batch_size}"
        raise ModelError(problem)
    optional = {own.name for own in config.input if own.optional} | model.controls.names
    if missing := set(model.interface.inputs) - optional - set(step.inputs):
        raise ModelError(f"no input_map gives {model.name!r} its input {min(missing)!r}")


def _check_match(tensor: str, source: _End, target: _End) -> None:
    """Shapes may agree with their rows or without, as in Triton."""
    one, other = source.port, target.port
    bare = one.shape[source.has_rows :], other.shape[target.has_rows :]
    if one.datatype != other.datatype or not (agree(one.shape, other.shape) or agree(*bare)):
        raise ModelError(
            f"tensor {tensor!r} is {one.datatype} {list(one.shape)} as {source.name}, but "
            f"{other.datatype} {list(other.shape)} as {target.name}"
        )


def _suits_a_gpu(port: Port) -> bool:
    """A few integers may be a shape, which the host reads."""
    return port.datatype != "BYTES" and not ("INT" in port.datatype and len(port.shape) < 2)

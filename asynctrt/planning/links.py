"""Matching `State`'s names with a model's tensors. It needs no ranges, so it precedes a build."""

import fnmatch
import re
from collections.abc import Callable, Mapping, Sequence

from asynctrt.errors import ModelError
from asynctrt.spec import FREE, State, TensorSpec

_MOST_NAMES = 12


def find_links(
    state: State, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> dict[str, str]:
    """For each input that is state, in the model's order, the output that feeds it."""
    takers, givers = ({spec.name: spec for spec in specs} for specs in (inputs, outputs))
    links: dict[str, str] = {}
    for output, name in _expanded(state.links, inputs, outputs).items():
        if name not in takers or not _fits(givers[output], takers[name]):
            problem = f"that is {_described(takers[name])}" if name in takers else "there is none"
            raise ModelError(
                f"state= links output {output!r}, {_described(givers[output])}, to input {name!r}, "
                f"but {problem}; {_fitting('inputs', inputs, givers[output], _fits)}"
            )
        if links.setdefault(name, output) != output:
            raise ModelError(f"state= links both {links[name]!r} and {output!r} to input {name!r}")
    others = [name for name in takers if name not in links]
    for option, given in (("mask", state.mask), ("positions", state.positions)):
        if given is not None and given not in others:
            raise ModelError(
                f"State's {option}= names {given!r}, but the inputs that are not state are "
                f"{_listed(others)}"
            )
    return {name: links[name] for name in takers if name in links}


def _expanded(
    links: Mapping[str, str], inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> dict[str, str]:
    """An exact name wins, and then the earliest pattern. Stars carry their text over, in order."""
    names, takers = [spec.name for spec in outputs], {spec.name: spec for spec in inputs}
    found = {key: name for key, name in links.items() if key in names}
    for key, name in [link for link in links.items() if link[0] not in names]:
        pieces = [re.sub(r"\\[Zz]$", "", fnmatch.translate(piece)) for piece in key.split("*")]
        pattern = re.compile("(.*)".join(pieces), re.DOTALL)
        matches = [match for output in names if (match := pattern.fullmatch(output))]
        if not matches:
            known = f"the outputs are {_listed(names)}"
            if name in takers:
                known = _fitting("outputs", outputs, takers[name], lambda a, b: _fits(b, a))
            elif key in takers:
                known = f"a link goes from an output to an input, and {known}"
            raise ModelError(f"state= names the output {key!r}, but there is none; {known}")
        for match in matches:
            first, *rest = [name] if name in takers else name.split("*", pattern.groups)
            texts = zip(match.groups(), rest, strict=False)
            found.setdefault(match.string, first + "".join(a + b for a, b in texts))
    return found


def _fits(output: TensorSpec, spec: TensorSpec) -> bool:
    """A tensor with no declared shape looks like a scalar, so only a run can judge that."""
    lengths = zip(output.shape, spec.shape, strict=False)
    return (
        output.dtype == spec.dtype
        and (len(output.shape) == len(spec.shape) or not (output.shape and spec.shape))
        and all(a == b or FREE in (a, b) for a, b in lengths)
    )


def _fitting(
    kind: str,
    specs: Sequence[TensorSpec],
    other: TensorSpec,
    fits: Callable[[TensorSpec, TensorSpec], bool],
) -> str:
    if names := [spec.name for spec in specs if fits(other, spec)]:
        return f"the {kind} that would fit are {_listed(names)}"
    return f"none of the {kind} {_listed([spec.name for spec in specs])} would fit"


def _described(spec: TensorSpec) -> str:
    return f"{spec.dtype} of shape {spec.shape}"


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES
    return f"{list(names[:_MOST_NAMES])}{f' and {more} more' * (more > 0)}"

"""Which outputs a request wants, and where."""

import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from asynctrt.errors import InputError
from asynctrt.memory.region import Region
from asynctrt.memory.tensor import Tensor, wrap
from asynctrt.model.buckets import Padding

Names: TypeAlias = Collection[str]

_CACHED = 64


@dataclass(frozen=True, slots=True)
class Selection:
    names: tuple[str, ...]  # In the model's order.
    as_tensors: frozenset[str]
    downloaded: frozenset[str]
    kept: frozenset[str]  # Those that stay on a GPU.
    routed: bool  # Whether a GPU is to download less than everything.
    with_state: tuple[str, ...] = ()  # All that a step is to return, if some of that is state.

    def present(self, found: dict[str, Any], padding: Padding | None) -> dict[str, Any]:
        """Host arrays were trimmed as they were copied. Those on a GPU get a view."""
        for name, own in padding.kept.items() if padding else ():
            if name in self.kept:
                found[name] = found[name][own]
        return {n: _tensor(found[n]) if n in self.as_tensors else found[n] for n in self.names}


class Selector:
    def __init__(
        self, names: Sequence[str], *, on_gpu: bool, on_request: Sequence[str] = ()
    ) -> None:
        self._names, self._by_default = (*names, *on_request), tuple(names)
        self._on_gpu = on_gpu
        self._select = functools.lru_cache(_CACHED)(self._check)

    def select(self, outputs: Names | None, on_device: bool | Names) -> Selection | None:
        """None stands for the usual case: all outputs, as host arrays."""
        if outputs is None and on_device is False:
            return None
        return self._select(
            None if outputs is None else _as_names("outputs", outputs),
            on_device if isinstance(on_device, bool) else _as_names("on_device", on_device),
        )

    def _check(
        self, outputs: tuple[str, ...] | None, on_device: bool | tuple[str, ...]
    ) -> Selection:
        if outputs is None:
            outputs = self._by_default
        elif not outputs:
            raise InputError(f"outputs= names nothing; the model's outputs are {list(self._names)}")
        if isinstance(on_device, bool):
            on_device = outputs if on_device else ()
        for name in (*outputs, *on_device):
            if name not in self._names:
                raise InputError(
                    f"there is no output {name!r}; the model's outputs are {list(self._names)}"
                )
            if name not in outputs:
                raise InputError(f"on_device= names {name!r}, which outputs= leaves out")
        as_tensors = frozenset(on_device)
        kept = as_tensors if self._on_gpu else frozenset()
        names = tuple(name for name in self._names if name in outputs)
        downloaded = frozenset(names) - kept
        routed = self._on_gpu and len(downloaded) < len(self._names)
        return Selection(names, as_tensors, downloaded, kept, routed)


def _as_names(option: str, given: object) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"{option} must be the names of outputs, not {given!r}")
    return names


def _tensor(value: Any) -> Any:
    """Text, a sequence or a map stays as it is."""
    if type(value) is Region:
        return wrap(value)
    return Tensor.from_numpy(value) if holds_numbers(value) else value


def holds_numbers(value: object) -> bool:
    return isinstance(value, np.ndarray) and not value.dtype.hasobject

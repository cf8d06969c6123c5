"""`Pool.refit`: prepare while the pool runs, let it come to rest, apply, and go on.

Like a batch, a refit is carried by callbacks, so that no caller's `await` can leave the pool
paused.
"""

import os
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from asynctrt.backends.protocol import Backend
from asynctrt.errors import AsyncTRTError, InputError
from asynctrt.memory.dtypes import BY_NAME
from asynctrt.memory.importing import borrow_from_gpu
from asynctrt.memory.tensor import Tensor, wrap
from asynctrt.pool.dispatcher import Dispatcher
from asynctrt.pool.loop import Waiter, wait_until, wake_all
from asynctrt.pool.recovery import for_caller
from asynctrt.spec import Array

Weights: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]

_SAFETENSORS_DTYPES = {
    **{
        f"{kind[0].upper()}{bits}": f"{kind}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}


@dataclass(eq=False)
class _Refit:
    weights: Any
    ended: bool = False
    error: AsyncTRTError | None = None
    waiters: list[Waiter] = field(default_factory=list)

    def end(self, error: BaseException | None) -> None:
        if not self.ended:
            self.ended, self.weights = True, None
            self.error = None if error is None else for_caller(error)
            wake_all(self.waiters)


class Refits:
    """They take turns, in the order of the calls, so that each builds on the last."""

    def __init__(self, dispatcher: Dispatcher, backend: Backend) -> None:
        self._dispatcher = dispatcher
        self._backend = backend
        self._line: deque[_Refit] = deque()
        dispatcher.on_stop.append(self._fail_all)

    async def run(self, weights: Weights) -> None:
        self._dispatcher.check_open()
        refit = _Refit(_borrowed(weights))
        self._line.append(refit)
        if len(self._line) == 1:
            self._begin()
        try:
            await wait_until(self._dispatcher.loop, refit.waiters, lambda: refit.ended)
        finally:
            refit.end(None)  # If the caller has gone, a refit that has not been applied is dropped.
        if refit.error is not None:
            raise refit.error

    def _begin(self) -> None:
        while self._line and self._line[0].ended:
            self._line.popleft()
        if self._line:
            refit, weights = self._line[0], self._line[0].weights
            self._dispatcher.in_background(
                lambda: self._backend.prepare_refit(_read(weights)), partial(self._prepared, refit)
            )

    def _prepared(self, refit: _Refit, apply: Callable[[], None], error: Exception | None) -> None:
        if error is not None:
            refit.end(error)
        if refit.ended:
            self._begin()
        else:
            self._dispatcher.pause(partial(self._at_rest, refit, apply))

    def _at_rest(self, refit: _Refit, apply: Callable[[], None]) -> None:
        if refit.ended:
            self._applied(refit, None, None)
        else:
            self._dispatcher.in_background(apply, partial(self._applied, refit))

    def _applied(self, refit: _Refit, _: None, error: Exception | None) -> None:
        if error is not None:
            raise error  # The weights may be a mixture, so this breaks the pool.
        refit.end(None)
        self._dispatcher.resume()
        self._begin()

    def _fail_all(self, reason: AsyncTRTError) -> None:
        while self._line:
            self._line.popleft().end(reason)


def _borrowed(weights: Any) -> Any:
    """GPU arrays are taken on the caller's thread, whose current stream produces them."""
    if isinstance(weights, str | os.PathLike) or hasattr(weights, "get_tensor"):
        return weights
    if not isinstance(weights, Mapping):
        raise InputError(
            "refit takes a mapping of names to arrays, or the path of a safetensors file, "
            f"not a {type(weights).__name__}"
        )
    if not isinstance(weights, dict):  # It may read from disk at each look-up.
        return weights
    borrowed = dict(weights)
    for name, value in weights.items():
        if not isinstance(value, Tensor) and (region := borrow_from_gpu(value)):
            borrowed[name] = wrap(region)
    return borrowed


def _read(weights: Any) -> dict[str, Array]:
    if isinstance(weights, str | os.PathLike):
        arrays = _read_safetensors(Path(weights))
    else:
        get = getattr(weights, "get_tensor", None) or weights.__getitem__
        arrays = {name: _as_array(name, get(name)) for name in list(weights.keys())}
    if not arrays:
        raise InputError("refit was given no weights")
    return arrays


def _as_array(name: object, value: Any) -> Array:
    if not isinstance(name, str):
        raise InputError(f"a weight's name must be a string, not {name!r}")
    speaks = hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")
    try:
        if speaks and not isinstance(value, np.ndarray):
            return Tensor.from_dlpack(value).numpy()
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"weight {name!r}: {error}") from None
    return (
        array.astype(array.dtype.newbyteorder("="), copy=False)
        if not array.dtype.isnative
        else array
    )


def _read_safetensors(path: Path) -> dict[str, Array]:
    import safetensors

    try:
        tensors = safetensors.deserialize(path.read_bytes())
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {str(path)!r} as a safetensors file: {error}") from None
    arrays = {}
    for name, found in tensors:
        if found["dtype"] not in _SAFETENSORS_DTYPES:
            raise InputError(f"weight {name!r} has the unsupported dtype {found['dtype']}")
        dtype = BY_NAME[_SAFETENSORS_DTYPES[found["dtype"]]]
        arrays[name] = np.frombuffer(found["data"], dtype).reshape(found["shape"])
    return arrays

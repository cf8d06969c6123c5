"""A pool in each of Ray's actors: a deployment for Ray Serve, and a stage for Ray Data."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any

import numpy as np

from asynctrt.admission.checker import Inputs
from asynctrt.admission.selection import Names
from asynctrt.blocking.client import open_blocking, pool_of
from asynctrt.errors import AsyncTRTError, InputError, pip_install
from asynctrt.graph.models import Model
from asynctrt.opener import open_pool
from asynctrt.pool.pool import Outputs, signature_of
from asynctrt.pool.statistics import Statistics
from asynctrt.spec import Array

try:
    from ray import serve
except ImportError as error:
    raise ImportError(f"asynctrt.ray needs Ray; {pip_install('ray')}") from error

__all__ = ["PoolDeployment", "PoolStage"]

# Serve's default of 5 would keep every batch that small. This is two batches for each slot of a
# pool with the default options.
_MAX_ONGOING_REQUESTS = 256


class _Replica:
    """Serve awaits the constructor and the destructor, on the loop that runs the methods."""

    async def __init__(self, model: Model, **options: Any) -> None:  # type: ignore[misc]
        self._stack = AsyncExitStack()
        self._pool = await self._stack.enter_async_context(open_pool(model, **options))

    async def infer(
        self,
        inputs: Inputs,
        *,
        timeout: float | None = None,
        priority: float = 0,
        outputs: Names | None = None,
    ) -> Outputs:
        return await self._pool.infer(inputs, timeout=timeout, priority=priority, outputs=outputs)

    async def statistics(self) -> Statistics:
        return self._pool.statistics()

    async def check_health(self) -> None:
        if not (health := self._pool.health):
            raise AsyncTRTError(f"the pool is {health}")

    async def __del__(self) -> None:
        await self._stack.aclose()


PoolDeployment = serve.deployment(
    _Replica, name="PoolDeployment", max_ongoing_requests=_MAX_ONGOING_REQUESTS
)
"""`PoolDeployment.bind(model, **options)` takes the arguments of `open_pool`.

Its handle has `infer.remote(inputs, *, timeout, priority, outputs)` and `statistics.remote()`. A
replica takes 256 requests at once. Further ones wait in Serve, where `max_queued_requests` limits
them. Serve replaces a replica whose pool stays unhealthy.
"""


class PoolStage:
    """A class for `Dataset.map_batches`, which adds a column for each of a model's outputs.

    A row of the dataset holds one row of each input, with no batch axis.

    If the model does not batch, each row runs alone, and its column holds the whole output.

    Args:
        model: An ONNX model or a TensorRT engine, as bytes or a path that each node can read.
        columns: The column for each input, where that is not the input's name.
        keep: The columns to pass on. The default is all.
        outputs: The outputs that are wanted. The default is all.
        options: As for `open_pool`.
    """

    def __init__(
        self,
        model: Model,
        *,
        columns: Mapping[str, str] | None = None,
        keep: Names | None = None,
        outputs: Names | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(columns, Mapping | None):
            raise InputError(f"columns must map inputs' names to columns' names, not {columns!r}")
        self._keep = None if keep is None else _names("keep", keep)
        wanted = None if outputs is None else _names("outputs", outputs)
        self._pool = pool = open_blocking(model, **options)
        try:
            _check_known("input", columns or (), pool.inputs)
            _check_known("output", wanted or (), pool.outputs)
        except InputError:
            pool.close()
            raise
        self._columns = {name: (columns or {}).get(name, name) for name in pool.inputs}
        self._outputs = list(pool.outputs) if wanted is None else wanted
        signature = signature_of(pool_of(pool))
        self._axes = {name: signature[name].batch for name in (*pool.inputs, *pool.outputs)}
        self._has_rows_first = all(axis == 0 for axis in self._axes.values())

    def __call__(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        if not isinstance(batch, Mapping):
            raise InputError(f"PoolStage needs batch_format='numpy', not a {type(batch).__name__}")
        keep = list(batch) if self._keep is None else self._keep
        _check_known("column", [*self._columns.values(), *keep], batch)
        if both := [name for name in self._outputs if name in keep]:
            raise InputError(
                f"the output {both[0]!r} would replace the column of that name; rename the "
                "column, or leave it out of keep="
            )
        inputs = {name: batch[column] for name, column in self._columns.items()}
        uniform = all(len(column) and column.dtype != object for column in inputs.values())
        if uniform and self._pool.batching and self._has_rows_first and not self._pool.stages[1:]:
            outputs = self._pool.infer(inputs, outputs=self._outputs)
        else:
            outputs = self._row_by_row(inputs)
        return {name: batch[name] for name in keep} | outputs

    def _row_by_row(self, inputs: Mapping[str, Array]) -> Outputs:
        """For rows of several shapes, and for a model whose rows mix or are not all first."""
        pool = self._pool
        requests = (
            {name: self._as_request(name, value) for name, value in zip(inputs, row, strict=True)}
            for row in zip(*inputs.values(), strict=True)
        )
        with pool.map(requests, outputs=self._outputs) as results:
            answers = list(results)
        columns = {}
        for name in self._outputs:
            has_batch_axis = pool.batching or pool.outputs[name].shape[:1] == (1,)
            axis = self._axes[name] if pool.batching else 0
            rows = (a[name].take(0, axis) if has_batch_axis else a[name] for a in answers)
            columns[name] = _column(list(rows))
        return columns

    def _as_request(self, name: str, value: Any) -> Array:
        axis, rank = self._axes[name], len(self._pool.inputs[name].shape)
        if axis is None and np.ndim(value) == rank:
            return np.asarray(value)
        return np.expand_dims(value, axis or 0)


def _column(values: Sequence[Array]) -> Array:
    if len({value.shape for value in values}) == 1:
        return np.stack(values)
    return np.fromiter(values, object, len(values))


def _names(option: str, given: Any) -> list[str]:
    several = isinstance(given, Iterable) and not isinstance(given, str)
    names = list(given) if several else [given]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"{option} must be a list of names, not {given!r}")
    return names


def _check_known(kind: str, names: Iterable[str], known: Mapping[str, object]) -> None:
    for name in names:
        if name not in known:
            raise InputError(f"there is no {kind} {name!r}; the {kind}s are {list(known)}")

"""The classification extension: an output's greatest values, as "value:index:label"."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asynctrt.server.calls import TEXT, Tensor, framed
from asynctrt.server.refusals import Refusal


def classify(
    name: str, array: NDArray[Any], count: int, labels: Sequence[str], has_rows: bool
) -> Tensor:
    """Of equal values, the first comes first."""
    if array.dtype.hasobject:
        raise Refusal(400, f"output {name!r} is {TEXT}, so it has no classes")
    rows = len(array) if has_rows else 1
    is_whole = array.dtype.kind in "biu"
    values = array.reshape(rows, array.size // max(rows, 1))
    values = values if is_whole else values.astype(np.float64)
    order = np.argsort(~values if is_whole else -values, axis=1, kind="stable")[:, :count]
    pieces = []
    best = np.take_along_axis(values, order, 1)
    for value, index in zip(best.ravel().tolist(), order.ravel().tolist(), strict=True):
        label = labels[index] if index < len(labels) else ""
        text = f"{value:{'d' if is_whole else 'f'}}:{index}{':' * bool(label)}{label}".encode()
        pieces.append(text)
    return Tensor(name, TEXT, order.shape if has_rows else order.shape[1:], framed(pieces))

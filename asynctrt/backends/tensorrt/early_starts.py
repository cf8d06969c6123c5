"""Removing a race from the graphs that TensorRT-RTX's convolutions make on Hopper.

There a kernel may start while the one before it ends, and must then wait before it reads that one's
output. These kernels wait for their main operand. They do not wait for a side operand, such as the
residual that they add, so they can read one that is still being written. Other work on the GPU
widens the gap, until up to one run in ten is wrong.

A kernel's arguments name its main operand first, then any side operands, and its output last. It
keeps its early start only if each side operand is known to be whole by then. Taking away every
early start would cost ResNet-50 4% of its rate, and 13% with few callers.

Keeping launches apart would not do, since other processes cause the race too. A launch with no
graph has an event between its kernels.
"""

import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from asynctrt.cuda.graph_edges import Edge, Recording
from asynctrt.memory.buffers import Buffer

_FURTHEST_BACK = 8


def forbid_races(memory: Iterable[Buffer], recording: Recording) -> None:
    """`memory` has the activations, the inputs and the outputs."""
    ends = sorted(end for own in memory for end in (own.address, own.address + own.size))

    @functools.cache
    def operands(node: int) -> list[int]:
        words = recording.arguments(node)
        is_inside = np.searchsorted(np.array(ends, np.uint64), words, "right") % 2 == 1
        return list(words[is_inside].tolist())

    if racing := racing_edges(recording.edges(), operands):
        recording.make_ordinary(racing)


def racing_edges(edges: Sequence[Edge], operands: Callable[[int], Sequence[int]]) -> list[Edge]:
    before: dict[int, list[int]] = {}
    for edge in edges:
        before.setdefault(edge.head, []).append(edge.tail)

    def is_whole(address: int, tail: int) -> bool:
        """True if the last kernel to name the address came before the tail, which waited."""
        node = tail
        for _ in range(_FURTHEST_BACK):
            if address in (named := operands(node)):
                return node != tail and address not in named[1:]
            if len(before.get(node, ())) != 1:
                break
            (node,) = before[node]
        return False

    def is_safe(edge: Edge) -> bool:
        named = operands(edge.head)
        return len(named) > 1 and all(is_whole(side, edge.tail) for side in named[1:-1])

    return [edge for edge in edges if edge.is_early and not is_safe(edge)]

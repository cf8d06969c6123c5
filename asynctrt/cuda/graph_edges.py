"""A captured graph before it is instantiated: its edges, and its kernels' arguments."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from asynctrt.cuda.driver import api, call, check
from asynctrt.spec import Array

_WORD = 8


class Edge(NamedTuple):
    tail: int
    head: int
    kind: Any

    @property
    def is_early(self) -> bool:
        """Whether its head may start before its tail has ended. CUDA calls that programmatic."""
        return bool(self.kind.type)


class Recording:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._version = "_v2" if api().CUDA_VERSION < 13000 else ""
        self._nodes: dict[int, Any] = {}
        self._sizes: dict[int, list[int]] = {}  # Of each function's parameters.

    def edges(self) -> list[Edge]:
        def ask(count: int) -> list[Any]:
            status, *found = getattr(api(), f"cuGraphGetEdges{self._version}")(self._handle, count)
            check("cuGraphGetEdges", status)
            return list(found)

        tails, heads, kinds, _ = ask(ask(0)[-1])
        self._nodes = {int(node): node for node in (*tails, *heads)}
        return list(map(Edge, map(int, tails), map(int, heads), kinds))

    def arguments(self, node: int) -> Array:
        """As 64-bit words, which is how addresses are aligned. Only a kernel has any."""
        status, kernel = api().cuGraphKernelNodeGetParams(self._nodes[node])
        if status or not int(kernel.kernelParams):
            return np.zeros(0, np.uint64)
        sizes = self._parameter_sizes(kernel.func)
        places = (ctypes.c_void_p * len(sizes)).from_address(int(kernel.kernelParams))
        whole = (size - size % _WORD for size in sizes)
        return np.frombuffer(b"".join(map(ctypes.string_at, places, whole)), np.uint64)

    def make_ordinary(self, edges: Sequence[Edge]) -> None:
        ends = [[self._nodes[edge[end]] for edge in edges] for end in (0, 1)]
        for action, kinds in (
            ("Remove", [edge.kind for edge in edges]),
            ("Add", [api().CUgraphEdgeData() for _ in edges]),
        ):
            name = f"cuGraph{action}Dependencies{self._version}"
            call(name, self._handle, *ends, kinds, len(edges))

    def _parameter_sizes(self, function: Any) -> list[int]:
        if (sizes := self._sizes.get(int(function))) is None:
            sizes = self._sizes[int(function)] = []
            while not (found := api().cuFuncGetParamInfo(function, len(sizes)))[0]:
                sizes.append(found[2])
        return sizes

"""The GPU memory that a pool takes beyond its weights, activations and buffers.

The driver reports only the whole GPU's free memory, which other processes change. So only a context
is measured, and the rest is allowed for by these sizes, which were seen on an H100.
"""

import statistics
from contextlib import ExitStack, closing

from asynctrt.backends.tensorrt.engine import Engine
from asynctrt.backends.tensorrt.late_graphs import MOST_GRAPHS
from asynctrt.backends.tensorrt.survey import Survey
from asynctrt.options import Options
from asynctrt.planning.memory import input_sizes
from asynctrt.planning.profiles import Profiles

_PAGE = 2 << 20  # The driver gives memory out in these.
_START = 80 << 20  # The weights' last chunk of 32 MiB, the kernels, and TensorRT's own state.
_FOR_SIZE = 16  # A larger model has more kernels, so this share of its weights is added.
_GRAPH = 384 << 10
_RTX_CONTEXT = 74 << 20  # Whatever the model. It may seem less, as closed ones' memory is reused.
_CONTEXTS_MEASURED = 3


def overheads(
    engine: Engine, profiles: Profiles, found: Survey, options: Options, *, has_one_row: bool
) -> dict[str, int]:
    """A `MemoryPlan`'s `contexts` and `reserve`."""
    library, context = engine.library, _context_size(engine, options)
    contexts, graphs = len(profiles), 0
    if options.graphs and not found.growing:
        contexts += len(profiles) if library.graphs_share_a_context else len(found.graph_shapes)
        # Each shape from the open has one graph with its copies, and one without.
        graphs = 2 * len(found.graph_shapes) + MOST_GRAPHS * found.has_other_shapes
    sizes = (found.activations, *input_sizes(profiles), *found.output_sizes)
    rounding = _PAGE + sum(-size % _PAGE for size in sizes if size > _PAGE // 2)
    shared = has_one_row + len(profiles) * (found.has_detour and found.has_other_shapes)
    if library.is_rtx:  # TensorRT-RTX keeps the memory of the two that were measured.
        shared = max(shared, 2 - contexts)
    return {
        "contexts": contexts * context + graphs * _GRAPH + rounding,
        "reserve": _START + engine.size // _FOR_SIZE + shared * context,
    }


def _context_size(engine: Engine, options: Options) -> int:
    """Other processes disturb the measure, so it is capped. On a Jetson, whose GPU has the host's
    memory, any allocation does. So where contexts are quick to make, several are measured."""
    is_rtx, device = engine.library.is_rtx, engine.device
    least = _RTX_CONTEXT if is_rtx else 0
    if engine.size <= _PAGE or (is_rtx and options.memory_limit is None):
        return least
    with ExitStack() as stack:

        def add_context() -> int:
            before = device.free_memory()
            stack.enter_context(closing(engine.create_context(for_graphs=False)))
            return before - device.free_memory()

        add_context()  # The first pays the one-off costs, or reuses what the survey's context had.
        sizes = [add_context() for _ in range(1 if is_rtx else _CONTEXTS_MEASURED)]
    return min(max(statistics.median_low(sizes), least), least + engine.size)

"""Which free axes the model needs to be equal, whatever their names say."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from asynctrt.findings import Member
from asynctrt.graph.analysis.evaluation import NodeMisfit, sources
from asynctrt.graph.analysis.probe import Probe

_SHORTEST_TO_HALVE = 4  # A length of one would broadcast.
_MOST_GROUPS = 8


def find_ties(probe: Probe, free: Iterable[Member]) -> tuple[tuple[Member, ...], ...]:
    """Axes are in different groups only if either can be the shorter, and the model still runs."""
    alike: dict[int, list[Member]] = {}
    for name, axis in free:
        alike.setdefault(probe.shapes[name][axis], []).append((name, axis))
    groups: list[tuple[Member, ...]] = []
    for length, members in alike.items():
        while members:
            is_open = length >= _SHORTEST_TO_HALVE and len(groups) < _MOST_GROUPS
            group = _group(probe, members, length // 2) if is_open else members
            groups.append(tuple(group))
            members = [member for member in members if member not in group]
    return tuple(groups)


def _group(probe: Probe, members: Sequence[Member], shorter: int) -> Sequence[Member]:
    """The first one's. Each misfit adds to it the axes of the inputs that reach that node."""
    group = list(members[:1])
    while rest := [member for member in members if member not in group]:
        try:
            for shortened in (group, rest):
                probe.with_lengths((member, shorter) for member in shortened).run()
        except NodeMisfit as misfit:
            names = _inputs_of(misfit.node)
            reaching = [member for member in rest if member[0] in names] or rest
            group += [member for member in reaching if member[1] == group[0][1]] or reaching
        else:
            break
    return group


def _inputs_of(node: ir.Node) -> set[str | None]:
    names, seen, waiting = set(), {node}, [node]
    while waiting:
        for value in sources(waiting.pop()):
            if (producer := value.producer()) is None:
                names.add(value.name)
            elif producer not in seen:
                seen.add(producer)
                waiting.append(producer)
    return names

"""Lengths as expressions in a model's free axes, so that one run of a graph covers every size.

A `Size` is a polynomial in atoms. An atom is a free axis with its range, or some other function of
sizes. A function of one axis is known by its table of values over that range, so two ways to write
it are one atom, and one that is linear there becomes a polynomial.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from asynctrt.spec import Array

LARGEST = (1 << 31) - 1
_MOST_ENUMERATED = 1 << 20

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Neg": np.negative,
    "Abs": np.abs,
    "Sign": np.sign,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.round,
    "Trunc": np.trunc,
    "Log": np.log,
    "Min": np.minimum,
    "Max": np.maximum,
    "Mod": np.mod,
    "FMod": np.fmod,
    "Tanh": np.tanh,
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
    "Not": np.logical_not,
    "IsNaN": np.isnan,
    "Where": np.where,
    "FloorDiv": np.floor_divide,
    "Reciprocal": np.reciprocal,
    "Identity": np.asarray,
    "Relu": lambda x: np.maximum(x, 0),
}


class Atom:
    _serials = itertools.count()

    def __init__(self, function: str, arguments: tuple[Any, ...], dtype: str = "int64") -> None:
        self.function, self.arguments, self.dtype = function, arguments, dtype
        self.serial = next(self._serials)
        self.axes: frozenset[Axis] = frozenset().union(*map(axes_in, arguments))
        self.table: Array | None = None
        self.ends = (-math.inf, math.inf)


class Axis(Atom):
    """`name` says which of a request's lengths this is, if it is one."""

    def __init__(self, low: int, high: int, name: tuple[str, int] | None = None) -> None:
        super().__init__("Axis", ())
        self.axes, self.ends, self.name = frozenset([self]), (low, high), name
        self.count = high - low + 1
        self.atoms: dict[object, Atom] = {}  # Those of which this is the latest axis.

    @property
    def is_unknown(self) -> bool:
        return self.name is None and self.ends == (0, LARGEST)

    @property
    def size(self) -> "Size":
        return Size({(self,): 1})


Term: TypeAlias = tuple[Atom, ...]


class Size:
    """Never a constant: arithmetic gives an int instead. `==` compares the forms."""

    __slots__ = ("_hash", "axes", "terms")

    def __init__(self, terms: dict[Term, int]) -> None:
        self.terms, self._hash = terms, hash(frozenset(terms.items()))
        self.axes: frozenset[Axis] = frozenset().union(*(a.axes for t in terms for a in t))

    def __add__(self, other: "Dim") -> "Dim":
        return _sum([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: "Dim") -> "Dim":
        pairs = itertools.product(self.terms.items(), _terms(other).items())
        return _sum((_sorted(a + b), m * n) for (a, m), (b, n) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Dim":
        return self * -1

    def __sub__(self, other: "Dim") -> "Dim":
        return self + -other

    def __rsub__(self, other: "Dim") -> "Dim":
        return -self + other

    def __floordiv__(self, other: "Dim") -> "Dim":
        return applied("FloorDiv", self, other) if (q := quotient(self, other)) is None else q

    def __rfloordiv__(self, other: int) -> "Dim":
        found: Dim = applied("FloorDiv", other, self)
        return found

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return "{}..{}".format(*(f"{end:.0f}" for end in ends(self)))


Dim: TypeAlias = int | Size


def axes_in(value: object) -> frozenset[Axis]:
    return value.axes if isinstance(value, Size) else frozenset()


def unknown() -> Size:
    """A length that follows from others in a way that is not followed."""
    return Axis(0, LARGEST).size


def product(dims: Iterable[Dim]) -> Dim:
    found: Dim = 1
    for dim in dims:
        found = found * dim
    return found


def quotient(a: Dim, b: Dim) -> Dim | None:
    """The exact one, if the forms show that there is one."""
    if b == 0:
        return None
    divisor, found = max(_terms(b).items(), key=_order), []
    while a != 0:
        term, factor = max(_terms(a).items(), key=_order)
        rest = list(term)
        if factor % divisor[1] or any(term.count(x) < divisor[0].count(x) for x in divisor[0]):
            return None
        for atom in divisor[0]:
            rest.remove(atom)
        found.append((tuple(rest), factor // divisor[1]))
        a = a - _sum(found[-1:]) * b
    return _sum(found)


def ends(value: Dim | float) -> tuple[float, float]:
    """Bounds on it, which may be wide."""
    if not isinstance(value, Size):
        return value, value
    low = high = 0.0
    for term, factor in value.terms.items():
        own: list[float] = [factor]
        for atom in term:
            own = [a * b if a and b else 0 for a in (min(own), max(own)) for b in atom.ends]
        low, high = low + min(own), high + max(own)
    return low, high


def at_least(a: Dim, b: Dim) -> bool:
    """Whether that holds at every size."""
    low, high = ends(difference := a - b)
    if low >= 0 or high < 0:
        return low >= 0
    values = table(difference)
    return values is not None and bool((values >= 0).all())


def equal(a: Dim, b: Dim) -> bool:
    return a == b or (at_least(a, b) and at_least(b, a))


def minimum(a: Dim, b: Dim) -> Dim:
    return b if at_least(a, b) else a if at_least(b, a) else applied("Min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return a if at_least(a, b) else b if at_least(b, a) else applied("Max", a, b)


def never_falls(value: Dim, axis: Axis) -> bool:
    """Whether it is at least as large wherever that axis is longer."""
    if not isinstance(value, Size):
        return True
    if (values := table(value)) is not None:
        place = sorted(value.axes, key=_serial).index(axis) if axis in value.axes else None
        return place is None or bool((np.diff(values, axis=place) >= 0).all())
    return all(
        factor > 0 and all(_rises(atom, axis) for atom in term)
        for term, factor in value.terms.items()
        if any(axis in atom.axes for atom in term)
    )


def table(value: Dim) -> Array | None:
    """Its value at every size, with a dimension for each of its axes, unless those are too many."""
    axes = sorted(axes_in(value), key=_serial)
    if math.prod(axis.count for axis in axes) > _MOST_ENUMERATED:
        return None
    grids = np.meshgrid(
        *(np.arange(a.ends[0], a.ends[1] + 1.0) for a in axes), sparse=True, indexing="ij"
    )
    known: dict[Atom, Array] = dict(zip(axes, grids, strict=True))
    return np.broadcast_to(_evaluated(value, known), [axis.count for axis in axes])


def applied(function: str, *arguments: Any, dtype: str = "int64") -> Any:
    """One of FUNCTIONS, on sizes or numbers, with its result rounded to `dtype`."""
    atom = Atom(function, arguments, dtype)
    if not atom.axes:
        number = _call(function, dtype, arguments).item()
        return int(number) if dtype[0] != "f" and math.isfinite(number) else number
    key: object = (function, arguments, dtype)
    owner = max(atom.axes, key=_serial)
    if key not in owner.atoms:
        if (values := table(Size({(atom,): 1}))) is None:
            atom.ends = _wide_ends(function, list(map(ends, arguments)), dtype)
        elif (linear := _linear(values, owner if len(atom.axes) == 1 else None)) is not None:
            return linear
        else:
            atom.ends = float(np.nanmin(values)), float(np.nanmax(values))
            if len(atom.axes) == 1:
                atom.table = values
                atom = owner.atoms.setdefault(values.tobytes(), atom)
        owner.atoms[key] = atom
    return Size({(owner.atoms[key],): 1})


def is_whole(value: object) -> bool:
    if isinstance(value, Size):
        return all(atom.dtype[0] != "f" for term in value.terms for atom in term)
    return isinstance(value, int) or (isinstance(value, float) and value.is_integer())


def written(value: Any) -> Any:
    """As nested lists, for `computed`. Raises LookupError if it has an unknown length in it."""
    if isinstance(value, Axis):
        if value.name is None:
            raise LookupError("a length is not followed")
        return ("Axis", *value.name)
    if isinstance(value, Atom):
        return (value.function, value.dtype, *map(written, value.arguments))
    if not isinstance(value, Size):
        return value
    terms = [
        _joined("Mul", [*map(written, term), *[factor] * (factor != 1 or not term)])
        for term, factor in value.terms.items()
    ]
    return _joined("Add", terms)


def computed(expression: Any, shapes: Mapping[str, tuple[int, ...]]) -> float:
    """What `written` gave, for a request whose inputs have these shapes."""
    if not isinstance(expression, list | tuple):
        return float(expression)
    if expression[0] == "Axis":
        return shapes[expression[1]][expression[2]]
    function, dtype, *arguments = expression
    return float(_call(function, dtype, [computed(own, shapes) for own in arguments]))


def _joined(function: str, parts: list[Any]) -> Any:
    return functools.reduce(lambda a, b: (function, "int64", a, b), parts)


def _call(function: str, dtype: str, arguments: Iterable[Any]) -> Array:
    with np.errstate(all="ignore"):
        is_float = dtype[0] == "f"
        found = FUNCTIONS[function](
            *(np.asarray(a, dtype if is_float else float) for a in arguments)
        )
        return np.asarray(found if is_float else np.trunc(found * 1.0), float)


def _evaluated(value: Any, known: dict[Atom, Array]) -> Any:
    def of(atom: Atom) -> Array:
        if atom not in known and atom.table is not None:
            known[atom] = atom.table.reshape(known[next(iter(atom.axes))].shape)
        elif atom not in known:
            arguments = [_evaluated(argument, known) for argument in atom.arguments]
            known[atom] = _call(atom.function, atom.dtype, arguments)
        return known[atom]

    if not isinstance(value, Size):
        return float(value)
    return sum(math.prod(map(of, term), start=float(n)) for term, n in value.terms.items())


def _linear(values: Array, axis: Axis | None) -> Dim | float | None:
    """`values` as a constant, or else as a line in their one axis."""
    first = float(values.flat[0])
    if (values == first).all():
        return int(first) if first.is_integer() else first
    if axis is None or not (
        first.is_integer() and (slope := float(values[1] - first)).is_integer()
    ):
        return None
    is_line = (np.diff(values) == slope).all()
    return (axis.size - int(axis.ends[0])) * int(slope) + int(first) if is_line else None


def _wide_ends(function: str, each: list[tuple[float, float]], dtype: str) -> tuple[float, float]:
    is_positive_divisor = function in ("Div", "FloorDiv") and each[1][0] > 0
    if function in ("Min", "Max", "Floor", "Ceil", "Trunc") or is_positive_divisor:
        corners = [float(_call(function, dtype, c)) for c in itertools.product(*each)]
        if not any(map(math.isnan, corners)):
            return min(corners), max(corners)
    return (0, 1) if dtype == "bool" else (-math.inf, math.inf)


def _rises(atom: Atom, axis: Axis) -> bool:
    if atom is axis or axis not in atom.axes:
        return atom.ends[0] >= 0
    if atom.table is not None:
        return atom.ends[0] >= 0 and bool((np.diff(atom.table) >= 0).all())
    by_a_number = atom.function == "FloorDiv" and not axes_in(atom.arguments[1])
    return by_a_number and atom.arguments[1] > 0 and never_falls(atom.arguments[0], axis)


def _terms(value: Dim) -> dict[Term, int]:
    return value.terms if isinstance(value, Size) else {(): int(value)}


def _sum(terms: Iterable[tuple[Term, int]]) -> Dim:
    found: dict[Term, int] = {}
    for term, factor in terms:
        found[term] = found.get(term, 0) + factor
    found = {term: factor for term, factor in found.items() if factor}
    return Size(found) if any(found) else found.get((), 0)


def _serial(atom: Atom) -> int:
    return atom.serial


def _sorted(term: Term) -> Term:
    return tuple(sorted(term, key=_serial, reverse=True))


def _order(item: tuple[Term, int]) -> list[int]:
    return list(map(_serial, item[0]))

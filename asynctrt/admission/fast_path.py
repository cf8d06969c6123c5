"""Recognising the plain request: plain arrays of the model's dtypes, one for each input."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from numpy import ndarray

from asynctrt.admission.layouts import CACHED, Layout
from asynctrt.admission.state import IS_COMPILED, RequestState
from asynctrt.errors import InputError
from asynctrt.memory.pins import pins
from asynctrt.spec import Array, Shapes, TensorSpec

if TYPE_CHECKING:
    from asynctrt.memory import raw
if IS_COMPILED:
    raw.prepare()


class FastPath:
    def __init__(
        self,
        otherwise: Callable[[Any], RequestState],
        refused: Callable[[], None],
        find_pinned: Callable[[RequestState], None],
    ) -> None:
        """`otherwise` checks any other request."""
        self._otherwise, self._refused, self._find_pinned = otherwise, refused, find_pinned

    def serve(
        self,
        specs: Sequence[TensorSpec],
        layout_of: Callable[[Shapes], Layout],
        may_pad: Callable[[Sequence[Array]], bool] | None,
    ) -> None:
        """With no `specs`, no request is plain."""
        self._names, self._dtypes = [spec.name for spec in specs], [spec.dtype for spec in specs]
        self._numbers = {name: number for number, name in enumerate(self._names)}
        self._layout_of, self._may_pad = layout_of, may_pad
        # The last request's keys and their inputs' numbers, its shapes, and its layout.
        self._keys, self._places = self._names[:], list(range(len(specs)))
        self._shapes: Shapes = ()
        self._layout: Any = None
        self._known: dict[int, tuple[Shapes, Any]] = {}

    def check(self, inputs: Any) -> RequestState:
        try:
            request = self._match(inputs)
            if request is None:
                return self._otherwise(inputs)
            if pins:
                self._find_pinned(request)
            return request
        except InputError:
            self._refused()
            raise

    def _match(self, inputs: Any) -> RequestState | None:
        arrays = self._in_order(inputs) if type(inputs) is dict else [inputs]
        if not 0 < len(arrays) == len(self._dtypes):
            return None
        if not (IS_COMPILED and self._recall(arrays)):
            for array, dtype in zip(arrays, self._dtypes):  # noqa: B905 - It would cost time.
                if type(array) is not ndarray or (
                    array.dtype is not dtype and array.dtype != dtype
                ):
                    return None
            if self._may_pad is not None and not self._may_pad(arrays):
                return None
            self._lay_out(arrays)
        elif self._may_pad is not None and not self._may_pad(arrays):
            return None
        return RequestState(arrays, self._layout)

    def _recall(self, arrays: list[Any]) -> bool:
        """Whether the dtypes are right and the shapes are known. It makes no tuple of them."""
        if raw.are_like(arrays, self._dtypes, self._shapes):
            return True
        known = self._known.get(raw.hash_shapes(arrays))
        if known is None or not raw.are_like(arrays, self._dtypes, known[0]):
            return False
        self._shapes, self._layout = known
        return True

    def _lay_out(self, arrays: list[Any]) -> None:
        shapes = tuple([array.shape for array in arrays])
        if shapes != self._shapes:
            self._layout, self._shapes = tuple(self._layout_of(shapes)), shapes
            if IS_COMPILED:
                if len(self._known) >= CACHED:
                    self._known.clear()
                self._known[raw.hash_shapes(arrays)] = shapes, self._layout

    def _in_order(self, inputs: dict[Any, Any]) -> list[Any]:
        """Empty if the names are wrong. Most callers write their keys in one order."""
        if len(inputs) != len(self._keys):
            return []
        if not IS_COMPILED:
            return list(map(inputs.get, self._names))
        arrays, index = [None] * len(inputs), 0
        for key, array in inputs.items():
            if key is not self._keys[index]:
                if (place := self._numbers.get(key)) is None:
                    return []
                self._keys[index], self._places[index] = key, place
            arrays[self._places[index]] = array
            index += 1  # noqa: SIM113 - Cython makes a quick loop only of `items` itself.
        return arrays

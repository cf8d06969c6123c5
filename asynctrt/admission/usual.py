"""Recognising the usual request: plain arrays of the model's dtypes, one for each input."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from numpy import ndarray

from asynctrt.admission.layouts import Layout
from asynctrt.admission.state import IS_COMPILED, RequestState
from asynctrt.spec import Array, Shapes, TensorSpec

if TYPE_CHECKING:
    from asynctrt.memory import raw
if IS_COMPILED:
    raw.prepare()


class UsualRequests:
    def __init__(
        self,
        specs: Sequence[TensorSpec],
        layout_of: Callable[[Shapes], Layout],
        may_pad: Callable[[Sequence[Array]], bool] | None,
    ) -> None:
        """With no `specs`, no request is usual."""
        self._dtypes = [(spec.name, spec.dtype) for spec in specs]
        self._layout_of, self._may_pad = layout_of, may_pad
        self._shapes: Shapes = ()  # Those of the last request, and its layout.
        self._layout: Any = None

    def match(self, inputs: Any) -> RequestState | None:
        """None for any other. An InputError means that its shapes are refused."""
        if type(inputs) is ndarray:
            if len(self._dtypes) != 1 or inputs.dtype is not self._dtypes[0][1]:
                return None
            arrays = [inputs]
        elif type(inputs) is dict and 0 < len(inputs) == len(self._dtypes):
            arrays = []
            for name, dtype in self._dtypes:
                array = inputs.get(name)
                if type(array) is not ndarray:
                    return None
                if array.dtype is not dtype and array.dtype != dtype:
                    return None
                arrays.append(array)
        else:
            return None
        if self._may_pad is not None and not self._may_pad(arrays):
            return None
        if not (IS_COMPILED and raw.have_shapes(arrays, self._shapes)):
            shapes = tuple([array.shape for array in arrays])
            if shapes != self._shapes:
                self._layout, self._shapes = self._layout_of(shapes), shapes
        return RequestState(arrays, self._layout)

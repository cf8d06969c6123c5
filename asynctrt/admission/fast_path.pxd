cimport cython

from asynctrt.admission.state cimport RequestState
from asynctrt.memory cimport raw

cdef bint IS_COMPILED
cdef object ndarray
cdef list pins

@cython.final
cdef class FastPath:
    cdef list _names, _dtypes, _keys, _places
    cdef dict _numbers, _known
    cdef tuple _shapes
    cdef object _otherwise, _refused, _find_pinned, _layout_of, _may_pad, _layout

    cpdef RequestState check(self, inputs)

    @cython.locals(arrays=list)
    cdef RequestState _match(self, inputs)

    @cython.locals(known=tuple)
    cdef bint _recall(self, list arrays) except -1

    cdef _lay_out(self, list arrays)

    @cython.locals(arrays=list, index=Py_ssize_t)
    cdef list _in_order(self, dict inputs)

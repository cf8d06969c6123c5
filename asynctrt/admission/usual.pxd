cimport cython

from asynctrt.admission.state cimport RequestState
from asynctrt.memory cimport raw

cdef class UsualRequests:
    cdef list _dtypes
    cdef tuple _shapes
    cdef object _layout_of, _may_pad, _layout

    @cython.locals(arrays=list)
    cpdef match(self, inputs)

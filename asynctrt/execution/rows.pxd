cimport cython

from asynctrt.admission.state cimport RequestState
from asynctrt.memory cimport raw

cdef bint IS_COMPILED

@cython.locals(request=RequestState, rows=Py_ssize_t)
cpdef tuple survey(list parts)

@cython.locals(request=RequestState, index=Py_ssize_t)
cpdef hand_out(list requests, name, axes, output, bint copies)

@cython.locals(request=RequestState)
cpdef tuple times_of(list requests)

@cython.locals(request=RequestState, index=Py_ssize_t)
cdef list _copy_rows(list requests, name, int axis, output)

cpdef bint are_in_range(list limits, buffers, rows) except -1

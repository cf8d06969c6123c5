cimport cython

from asynctrt.admission.state cimport RequestState


cdef class Position:
    cdef public Py_ssize_t reads, writes, length, next_length


@cython.locals(request=RequestState, sequence=Position, index=Py_ssize_t, cells="int[:, ::1]")
cpdef tuple pages_of(list parts)

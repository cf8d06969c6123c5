cimport cython

from asynctrt.admission.state cimport RequestState

cdef class RequestTable:
    cdef readonly object emptied
    cdef object _scheduler
    cdef set _open
    cdef dict _rows_so_far, _ends
    cdef unsigned long long _accepted

    cpdef accept(self, RequestState request)

    @cython.locals(request=RequestState)
    cpdef begin(self, launch)

    @cython.locals(request=RequestState)
    cpdef release(self, requests)

    @cython.locals(request=RequestState, start=Py_ssize_t, stop=Py_ssize_t)
    cpdef finish(self, launch, errors)

    @cython.locals(request=RequestState)
    cdef _tell(self, list ended)

cimport cython

from asynctrt.admission.state cimport RequestState

cdef object clock, inf
cdef dict MOVES

@cython.locals(request=RequestState, group=list, groups=dict)
cdef list _by_key(list requests)

cdef bint _are_alike(RequestState a, RequestState b) except -1

@cython.final
cdef class Tally:
    cdef public unsigned long long requests, answered, failed, cancelled, timed_out
    cdef public unsigned long long overloaded, invalid, swaps, truncated

    cpdef count_failure(self, error)

@cython.final
cdef class RequestTable:
    cdef readonly object emptied
    cdef readonly list arrivals
    cdef object _scheduler
    cdef set _open
    cdef dict _rows_so_far
    cdef Tally _tally

    cpdef accept(self, RequestState request)
    cpdef hold(self, turns, RequestState request)
    cpdef fail(self, RequestState request, error)
    cpdef change(self, RequestState request, change)
    cdef _add(self, RequestState request)
    cdef bint _has_all_rows(self, RequestState request, Py_ssize_t more) except -1

    @cython.locals(arrivals=list, start=Py_ssize_t, stop=Py_ssize_t)
    cpdef report_arrivals(self)

    @cython.locals(request=RequestState)
    cpdef begin(self, launch)

    @cython.locals(request=RequestState)
    cpdef release(self, requests)

    @cython.locals(request=RequestState, start=Py_ssize_t, stop=Py_ssize_t)
    cpdef finish(self, launch, errors)

    @cython.locals(request=RequestState, failed=list)
    cdef Py_ssize_t _fail(self, requests, list errors) except -1

    @cython.locals(request=RequestState)
    cdef _tell(self, list ended)

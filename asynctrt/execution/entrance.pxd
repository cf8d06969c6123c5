cimport cython

from asynctrt.admission.state cimport RequestState
from asynctrt.admission.table cimport RequestTable
from asynctrt.admission.usual cimport UsualRequests

cdef object inf

@cython.final
cdef class Entrance:
    cdef public bint is_open
    cdef RequestTable _table
    cdef object _running, _own, _waiter, _scheduler, _steps, _check_open, _make_room, _start_at_once

    cpdef RequestState check(self, UsualRequests requests, inputs)
    cpdef submit(self, RequestState request)
    cpdef submit_and_wait(self, RequestState request)
    cpdef hold_and_wait(self, line, RequestState request)

cimport cython

from asynctrt.admission.state cimport RequestState
from asynctrt.admission.table cimport RequestTable
from asynctrt.admission.fast_path cimport FastPath

cdef object inf

@cython.final
cdef class Submitter:
    cdef public bint is_open
    cdef RequestTable _table
    cdef object _running, _own, _waiter, _scheduler, _ticks, _check_open, _make_room, _start_at_once

    cpdef RequestState check(self, FastPath requests, inputs)
    cpdef submit(self, RequestState request)
    cpdef submit_and_wait(self, RequestState request)
    cpdef hold_and_wait(self, turns, RequestState request)

cimport cython

from asynctrt.admission.state cimport RequestState
from asynctrt.admission.fast_path cimport FastPath
from asynctrt.execution.submitter cimport Submitter

@cython.final
cdef class SequenceState:
    cdef public object refusal, turns, constants, gpu, on_turn
    cdef public Py_ssize_t reads, writes, length, next_length
    cdef Submitter _submitter
    cdef FastPath _fast_path
    cdef object _dispatcher, _checker, _failed
    cdef bint _must_fit

    @cython.locals(request=RequestState)
    cpdef RequestState check(self, inputs)
    cpdef fit(self, RequestState request)
    cpdef submit_and_wait(self, RequestState request)
    cpdef dict commit(self, RequestState request)
    cpdef withdraw(self, RequestState request, why=*)
    cdef _place(self, RequestState request)

@cython.locals(request=RequestState, sequence=SequenceState, index=Py_ssize_t, cells="int[:, ::1]")
cpdef tuple pages_of(list parts)

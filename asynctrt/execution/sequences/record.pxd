cimport cython

from asynctrt.admission.state cimport RequestState
from asynctrt.admission.fast_path cimport FastPath
from asynctrt.execution.sequences.position cimport Position
from asynctrt.execution.submitter cimport Submitter

@cython.final
cdef class SequenceRecord(Position):
    cdef public object refusal, turns, constants, gpu, on_turn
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

cimport cython

cdef object inf

@cython.final
@cython.freelist(256)
cdef class RequestState:
    cdef public object key, priority, place, deadline, turn, padding, sources, defaulted, converts
    cdef public object pins, selection, spots, phase, arrived, started, leases, error
    cdef public object caller, changed, on_end, sequence, to_undo, row_errors
    cdef public dict outputs
    cdef public Py_ssize_t rows, room, taken, readers, step_length
    cdef public bint whole, in_place, produced, is_plain, in_bulk, is_late, is_over, is_part
    cdef public bint owns_inputs

    cpdef dict answer(self)
    cpdef tell(self)

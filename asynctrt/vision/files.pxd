from asynctrt.memory cimport raw

cdef bint IS_COMPILED

# raw.pyi says what these do. A caller may reshape an array at any time, so each checks its bounds.

cimport numpy as np
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.ref cimport Py_INCREF
from libc.stdlib cimport free
from libc.string cimport memcpy

cdef extern from * nogil:
    """
    /* The GPU reads a batch from memory, so it is written past the cache. That spares reading each
       line before it is overwritten. The processor itself does not read ahead across pages. */
    #if defined(__SSE2__) || defined(_M_X64)
    #include <emmintrin.h>
    static void stream_copy(char *target, const char *source, size_t size) {
        size_t done = (0 - (size_t)target) % 64;
        if (size < 4096) {
            memcpy(target, source, size);
            return;
        }
        memcpy(target, source, done);
        for (; done + 64 <= size; done += 64) {
            _mm_prefetch((const char *)((size_t)source + done + 4096), _MM_HINT_T1);
            for (size_t at = done; at < done + 64; at += 16)
                _mm_stream_si128((__m128i *)(target + at), _mm_loadu_si128((__m128i *)(source + at)));
        }
        memcpy(target + done, source + done, size - done);
        _mm_sfence();
    }
    #else
    #define stream_copy memcpy
    #endif
    """
    void stream_copy(char* target, char* source, size_t size)

cdef enum:
    MOST_AXES = 64
    MOST_BLOCKS = 64
    LONG_COPY = 1 << 18  # Other threads may run meanwhile.

cdef struct Copy:
    char* target
    char* source
    size_t size


cdef struct Column:
    size_t blocks  # One for each place on the axes before the rows.
    size_t size
    size_t filled
    bint is_shared


cdef inline prepare():
    np.import_array()


cdef inline Copy* _copies(Py_ssize_t count) except NULL:
    cdef Copy* copies = <Copy*>PyMem_Malloc((count + 1) * sizeof(Copy))
    if copies == NULL:
        raise MemoryError
    return copies


cdef inline void _run(Copy* copies, Py_ssize_t count, size_t size, bint streams) noexcept:
    if size < LONG_COPY:
        _copy_each(copies, count, streams)
    else:
        with nogil:
            _copy_each(copies, count, streams)


cdef inline void _copy_each(Copy* copies, Py_ssize_t count, bint streams) noexcept nogil:
    cdef Py_ssize_t index
    for index in range(count):
        if streams:
            stream_copy(copies[index].target, copies[index].source, copies[index].size)
        else:
            memcpy(copies[index].target, copies[index].source, copies[index].size)


cdef inline size_t _bytes(np.ndarray array, int axis) noexcept:
    """In one step along the axis before this one."""
    cdef size_t size = np.PyArray_ITEMSIZE(array)
    cdef int each
    for each in range(axis, array.ndim):
        size *= array.shape[each]
    return size


cdef inline size_t _blocks(np.ndarray array, int axis) noexcept:
    cdef size_t count = 1
    cdef int each
    for each in range(axis):
        count *= array.shape[each]
    return count


cdef inline bint _is_plain(np.ndarray array, int axis) noexcept:
    return (
        array is not None
        and 0 <= axis < array.ndim
        and np.PyArray_IS_C_CONTIGUOUS(array)
        and not np.PyArray_ISOBJECT(array)
    )


cdef inline bint _has_packed_rows(np.ndarray array, int axis) noexcept:
    return _is_plain(array, axis) and _blocks(array, axis) == 1


cdef inline bint _is_like(source, np.ndarray target) noexcept:
    return (
        np.PyArray_CheckExact(source)
        and np.PyArray_IS_C_CONTIGUOUS(<np.ndarray>source)
        and (
            np.PyArray_DESCR(<np.ndarray>source) == np.PyArray_DESCR(target)
            or np.PyArray_EquivArrTypes(<np.ndarray>source, target)
        )
    )


cdef inline bint are_like(list arrays, list dtypes, tuple shapes) except -1:
    cdef np.ndarray array
    cdef tuple shape
    cdef Py_ssize_t index, axis
    if not len(arrays) == len(dtypes) == len(shapes):
        return False
    for index in range(len(arrays)):
        given = arrays[index]
        if not np.PyArray_CheckExact(given):
            return False
        array, shape = <np.ndarray>given, shapes[index]
        if <void*>np.PyArray_DESCR(array) != <void*>dtypes[index] or array.ndim != len(shape):
            return False
        for axis in range(array.ndim):
            if array.shape[axis] != <Py_ssize_t>shape[axis]:
                return False
    return True


cdef inline size_t hash_shapes(list arrays) noexcept:
    cdef size_t found = 0
    cdef int axis
    for array in arrays:
        if np.PyArray_CheckExact(array):
            for axis in range((<np.ndarray>array).ndim):
                found = found * 1000003 + (<np.ndarray>array).shape[axis]
    return found


cdef inline bint _fill(np.ndarray target, tuple sources, size_t row, bint streams) except -1:
    """One after another, or with `row`, each at the start of that many bytes."""
    cdef size_t size, offset = 0, room = _bytes(target, 0)
    cdef Py_ssize_t index, count = len(sources)
    cdef Copy* copies = _copies(count)
    try:
        for index in range(count):
            source = sources[index]
            if not _is_like(source, target):
                return False
            size = _bytes(<np.ndarray>source, 0)
            if offset + (row or size) > room or size > (row or size):
                return False
            copies[index] = Copy(target.data + offset, (<np.ndarray>source).data, size)
            offset += row or size
        if offset == room:
            _run(copies, count, room, streams)
        return offset == room
    finally:
        PyMem_Free(copies)


cdef inline bint join(np.ndarray target, sources, int axis, bint streams) except -1:
    return _has_packed_rows(target, axis) and _fill(target, tuple(sources), 0, streams)


cdef inline bint join_all(list targets, list axes, list sources) except -1:
    cdef Py_ssize_t index, count = len(targets)
    cdef size_t size, block
    cdef np.ndarray target
    cdef list own
    cdef bint is_first = True
    cdef Column* column
    cdef Column* columns = <Column*>PyMem_Malloc((count + 1) * sizeof(Column))
    if columns == NULL:
        raise MemoryError
    try:
        for index in range(count):
            target, axis = <np.ndarray?>targets[index], axes[index]
            if not _is_plain(target, axis or 0) and (axis is not None or target.ndim):
                return False
            size = _bytes(target, axis or 0)
            columns[index] = Column(_blocks(target, axis or 0), size, 0, axis is None)
        for arrays in sources:
            own = arrays if type(arrays) is list else list(arrays)
            if len(own) != count:
                return False
            for index in range(count):
                column, target, source = columns + index, <np.ndarray>targets[index], own[index]
                if column.is_shared and not is_first:
                    continue
                if not _is_like(source, target):
                    return False
                size = _bytes(<np.ndarray>source, 0)
                if column.blocks != 1:
                    size //= column.blocks or 1
                if column.filled + size > column.size:
                    return False
                for block in range(column.blocks):
                    memcpy(
                        target.data + block * column.size + column.filled,
                        (<np.ndarray>source).data + block * size,
                        size,
                    )
                column.filled += size
            is_first = False
        return True
    finally:
        PyMem_Free(columns)


cdef inline bint begin_rows(np.ndarray target, sources) except -1:
    return _has_packed_rows(target, 0) and _fill(target, tuple(sources), _bytes(target, 1), False)


cdef inline list copy_rows(np.ndarray source, int axis, Py_ssize_t count, list lengths):
    cdef np.npy_intp shape[MOST_AXES]
    cdef np.ndarray own
    cdef np.dtype dtype
    cdef Py_ssize_t index, block, blocks
    cdef size_t row, size
    cdef char* start
    cdef Copy* copies
    cdef list found = []
    if not (_is_plain(source, axis) and 0 <= count <= source.shape[axis]):
        return None
    blocks, dtype = _blocks(source, axis), source.descr
    if blocks > MOST_BLOCKS or (lengths is not None and axis + 1 >= source.ndim):
        return None
    memcpy(shape, source.shape, source.ndim * sizeof(np.npy_intp))
    shape[axis], row, copies = 1, _bytes(source, axis + 1), _copies(count * blocks)
    try:
        for index in range(count):
            if lengths is not None:
                shape[axis + 1] = min(<Py_ssize_t>lengths[index], source.shape[axis + 1])
            Py_INCREF(dtype)  # The call takes a reference.
            own = _new_array(source.ndim, shape, dtype, 0)
            size = _bytes(own, axis)
            for block in range(blocks):
                start = source.data + (block * source.shape[axis] + index) * row
                copies[index * blocks + block] = Copy(own.data + block * size, start, size)
            found.append(own)
        _run(copies, count * blocks, count * blocks * row, False)
    finally:
        PyMem_Free(copies)
    return found


cdef inline bint is_within(np.ndarray array, Py_ssize_t rows, long long low, long long high) except -1:
    cdef size_t index, size
    cdef long long value
    cdef bint is_outside = False
    if not (_is_plain(array, 0) and np.PyArray_ISSIGNED(array) and 0 <= rows <= array.shape[0]):
        return False
    size = np.PyArray_ITEMSIZE(array)
    if size not in (4, 8) or not np.PyArray_ISBEHAVED_RO(array):
        return False
    for index in range(rows * _bytes(array, 1) // size):
        value = (<np.int64_t*>array.data)[index] if size == 8 else (<np.int32_t*>array.data)[index]
        is_outside |= (value < low) | (value > high)
    return not is_outside


cdef extern from "numpy/arrayobject.h":
    object _new_array "PyArray_Empty" (int, np.npy_intp*, np.dtype, int)


cdef extern from * nogil:
    """
    #ifdef _WIN32
    static char *read_file(const char *path, size_t most, size_t *size) { return NULL; }
    #else
    #include <fcntl.h>
    #include <sys/stat.h>
    #include <unistd.h>
    static char *read_file(const char *path, size_t most, size_t *size) {
        struct stat status;
        char *data = NULL;
        int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
        if (file < 0) return NULL;
        if (!fstat(file, &status) && S_ISREG(status.st_mode) && (size_t)status.st_size <= most)
            data = malloc(*size = status.st_size);
        if (data && read(file, data, *size) != (ssize_t)*size) {
            free(data);
            data = NULL;
        }
        close(file);
        return data;
    }
    #endif
    """
    char* read_file(char* path, size_t most, size_t* size)


cdef inline list read_files(list paths, size_t most):
    cdef Py_ssize_t index, count = len(paths)
    cdef Copy* files = _copies(count)
    for index in range(count):
        files[index] = Copy(NULL, <char*><bytes>paths[index], 0)
    with nogil:
        for index in range(count):
            files[index].target = read_file(files[index].source, most, &files[index].size)
    found = []
    try:
        for index in range(count):
            found.append(files[index].target[: files[index].size] if files[index].target else None)
    finally:
        for index in range(count):
            free(files[index].target)
        PyMem_Free(files)
    return found

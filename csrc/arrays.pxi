# Arrays as arguments of the kernels that run for every batch. A typed memoryview takes several
# times as long to acquire, and a batch would need a dozen.

from cpython.array cimport array, clone
from cpython.buffer cimport (
    PyBUF_C_CONTIGUOUS,
    PyBUF_FORMAT,
    PyBUF_WRITABLE,
    PyBuffer_Release,
    PyObject_GetBuffer,
)
from cpython.ref cimport PyObject


cdef extern from "Python.h" nogil:  # a tuple cannot change, so reading one needs no GIL
    Py_ssize_t size_of "PyTuple_GET_SIZE" (PyObject* items)
    PyObject* item_of "PyTuple_GET_ITEM" (PyObject* items, Py_ssize_t index)

cdef enum:
    CACHE_LINE = 64
    # Up to this many rows, integer work keeps the GIL: getting it back could take longer.
    FEW_ROWS = 256

cdef array NO_NUMBERS = array("q")


cdef inline array new_numbers(Py_ssize_t count):
    """An int64 array of the standard library's, which is much quicker to make than NumPy's."""
    return clone(NO_NUMBERS, count, False)


cdef inline int64_t* numbers_of(array numbers) noexcept nogil:
    return <int64_t*>numbers.data.as_longlongs


@cython.final
@cython.internal
@cython.freelist(16)
@cython.auto_pickle(False)
cdef class Held:
    """A buffer, which stays where it is for as long as this object lives."""

    cdef Py_buffer view

    def __dealloc__(self):
        PyBuffer_Release(&self.view)


cdef Held hold(values, int ndim, Py_ssize_t item_bytes, int flags):
    """A contiguous array of native integers: unsigned bytes, or signed if they are wider."""
    cdef Held held = Held.__new__(Held)
    PyObject_GetBuffer(values, &held.view, flags | PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)
    if held.view.len:
        require(<size_t>held.view.buf % item_bytes == 0, "an array must be aligned")
    cdef char code = held.view.format[0] if held.view.format else 0
    cdef bint is_integer = code == b"B" if item_bytes == 1 else code in b"ilq"
    if not (is_integer and held.view.itemsize == item_bytes and held.view.ndim == ndim):
        dtype = "uint8" if item_bytes == 1 else f"int{8 * item_bytes}"
        raise ValueError(f"an array must be {dtype} with {ndim} dimensions")
    return held


cdef inline Held hold_numbers(values):
    return hold(values, 1, sizeof(int64_t), 0)


cdef array copy_of_numbers(values):
    """No other thread can change it between a check and its use."""
    cdef Held held = hold_numbers(values)
    cdef array copy = new_numbers(held.view.shape[0])
    if held.view.len:
        memcpy(numbers_of(copy), held.view.buf, held.view.len)
    return copy


cdef inline Held hold_table(values, Py_ssize_t num_columns):
    cdef Held held = hold(values, 2, sizeof(int64_t), 0)
    if held.view.shape[0] == 0 or held.view.shape[1] != num_columns:
        raise ValueError(f"a table must have rows of {num_columns} numbers")
    return held


cdef Held hold_rows(values, Py_ssize_t item_bytes, Py_ssize_t rows, Py_ssize_t columns, int flags):
    """An array of exactly this shape. For None, the buffer is NULL."""
    if values is None:
        return Held.__new__(Held)
    cdef Held held = hold(values, 2, item_bytes, flags)
    if held.view.shape[0] != rows or held.view.shape[1] != columns:
        raise ValueError(
            f"an array must have the shape ({rows}, {columns}), "
            f"not ({held.view.shape[0]}, {held.view.shape[1]})"
        )
    return held


cdef inline Held hold_output(values, Py_ssize_t item_bytes, Py_ssize_t rows, Py_ssize_t columns):
    return hold_rows(values, item_bytes, rows, columns, PyBUF_WRITABLE)


def bytes_to_cache_line(block):
    """How far into an array of bytes its first cache line starts."""
    cdef Held held = hold(block, 1, 1, 0)
    return -<size_t>held.view.buf % CACHE_LINE

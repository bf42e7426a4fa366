# From the marks that `Assembly` writes to each micro-batch's `cu_seqlens` and counts.

cdef extern from "Python.h":
    ctypedef struct PyThreadState
    PyThreadState* PyEval_SaveThread()
    void PyEval_RestoreThread(PyThreadState* state)

cdef extern from * nogil:
    int count_bits "__builtin_popcountll" (unsigned long long bits)

cdef struct Tally:
    int64_t num_segments
    int64_t longest
    int64_t num_ignored


cdef inline int64_t count_common_bits(
    const uint8_t* sparse, const uint8_t* other, int64_t num_bytes
) noexcept nogil:
    cdef int64_t i, total = 0
    cdef uint64_t word, other_word
    for i in range(num_bytes // 8):
        memcpy(&word, sparse + 8 * i, 8)
        if word:
            memcpy(&other_word, other + 8 * i, 8)
            total += count_bits(word & other_word)
    for i in range(num_bytes // 8 * 8, num_bytes):
        total += count_bits(sparse[i] & other[i])
    return total


cdef Tally walk_micro_batch(
    const uint8_t* marks,
    int64_t num_rows,
    const uint8_t* columns,
    int64_t seq_len,
    int32_t* bounds,
    int64_t num_bounds,
) noexcept nogil:
    cdef Tally tally = Tally(0, 0, 0)
    cdef int64_t i, row, start, stop, num_bytes = plane_bytes(seq_len)
    cdef const uint8_t* ends
    for row in range(num_rows):
        ends = marks_of_row(marks, row, seq_len)
        tally.num_ignored += count_common_bits(ends + num_bytes, columns, num_bytes)
        start = 0
        while start < seq_len:
            stop = min(next_bit(ends, start, seq_len) + 1, seq_len)
            tally.num_segments += 1
            tally.longest = max(tally.longest, stop - start)
            if tally.num_segments < num_bounds:
                bounds[tally.num_segments] = <int32_t>(row * seq_len + stop)
            start = stop
    for i in range(tally.num_segments + 1, num_bounds):
        bounds[i] = <int32_t>(num_rows * seq_len)
    if num_bounds:
        bounds[0] = 0
    return tally


def segment_bounds(marks, int64_t seq_len, columns, int64_t micro_batch_size, cu_seqlens):
    """For each micro-batch: its segments, the length of the longest, and its ignored targets.

    Ignored targets are counted only in `columns`, a plane with a bit for each position of a row.
    Unless `cu_seqlens` is None, each of its rows gets 0, the end of every segment, and then the
    total again, as far as there is room.
    """
    cdef Held rows = hold(marks, 2, 1, 0), counted = hold(columns, 1, 1, 0)
    cdef Held bounds = Held.__new__(Held)
    cdef int64_t micro, num_bounds = 0
    cdef Tally tally
    require(0 < seq_len < INT32_MAX, "seq_len must be from 1 to 2**31 - 2")
    require(rows.view.shape[1] == marks_bytes(seq_len), "the marks must be of this seq_len")
    require(counted.view.shape[0] == plane_bytes(seq_len), "each column must have a bit")
    require(0 < micro_batch_size <= INT32_MAX // seq_len, "a micro-batch must fit in 31 bits")
    require(rows.view.shape[0] % micro_batch_size == 0, "rows must make whole micro-batches")
    cdef int64_t num_micros = rows.view.shape[0] // micro_batch_size
    if cu_seqlens is not None:
        bounds = hold(cu_seqlens, 2, sizeof(int32_t), PyBUF_WRITABLE)
        require(bounds.view.shape[0] == num_micros, "each micro-batch must have its bounds")
        num_bounds = bounds.view.shape[1]
    cdef Tally* tallies = <Tally*>calloc(num_micros + 1, sizeof(Tally))
    if not tallies:
        raise MemoryError()
    cdef PyThreadState* state = PyEval_SaveThread() if rows.view.shape[0] > FEW_ROWS else NULL
    for micro in range(num_micros):
        tallies[micro] = walk_micro_batch(
            marks_of_row(<const uint8_t*>rows.view.buf, micro * micro_batch_size, seq_len),
            micro_batch_size,
            <const uint8_t*>counted.view.buf,
            seq_len,
            <int32_t*>bounds.view.buf + micro * num_bounds if num_bounds else NULL,
            num_bounds,
        )
    if state:
        PyEval_RestoreThread(state)
    try:
        return [
            (tally.num_segments, tally.longest, tally.num_ignored) for tally in tallies[:num_micros]
        ]
    finally:
        free(tallies)

# From the marks that `Assembly` writes to each micro-batch's `cu_seqlens` and counts.

cdef extern from * nogil:
    int count_bits "__builtin_popcountll" (unsigned long long bits)

cdef struct Tally:
    int64_t num_segments
    int64_t longest
    int64_t num_ignored

cdef array NO_BOUNDS = array("i")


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
    const uint8_t* marks, int64_t num_rows, const uint8_t* columns, int64_t seq_len, int32_t* ends
) noexcept nogil:
    """`ends` gets the end of each segment, counted through all rows."""
    cdef Tally tally = Tally(0, 0, 0)
    cdef int64_t row, start, stop, num_bytes = plane_bytes(seq_len)
    cdef const uint8_t* own
    for row in range(num_rows):
        own = marks_of_row(marks, row, seq_len)
        tally.num_ignored += count_common_bits(own + num_bytes, columns, num_bytes)
        start = 0
        while start < seq_len:
            stop = min(next_bit(own, start, seq_len) + 1, seq_len)
            ends[tally.num_segments] = <int32_t>(row * seq_len + stop)
            tally.num_segments += 1
            tally.longest = max(tally.longest, stop - start)
            start = stop
    return tally


def segment_bounds(marks, int64_t seq_len, columns, int64_t micro_batch_size, int64_t min_segments):
    """It returns a list and an int32 array, each with a part for each micro-batch.

    The list has (targets, segments, length of the longest). Targets are counted only in `columns`,
    a plane with a bit for each position of a row. The array has 0, the end of every segment, and
    then the last end again, so that all parts are equally long and have room for `min_segments`.
    """
    cdef Held rows = hold(marks, 2, 1, 0), counted = hold(columns, 1, 1, 0)
    require(0 < seq_len < INT32_MAX, "seq_len must be from 1 to 2**31 - 2")
    require(rows.view.shape[1] == marks_bytes(seq_len), "the marks must be of this seq_len")
    require(counted.view.shape[0] == plane_bytes(seq_len), "each column must have a bit")
    require(0 < micro_batch_size <= INT32_MAX // seq_len, "a micro-batch must fit in 31 bits")
    require(rows.view.shape[0] % micro_batch_size == 0, "rows must make whole micro-batches")
    require(0 <= min_segments < INT32_MAX, "min_segments is out of range")
    cdef const uint8_t* kept = <const uint8_t*>counted.view.buf
    cdef int64_t num_kept = micro_batch_size * count_common_bits(kept, kept, plane_bytes(seq_len))
    # Every position may end a segment. Memory that is not written to costs nothing.
    cdef int32_t* ends = <int32_t*>malloc((rows.view.shape[0] * seq_len + 1) * sizeof(int32_t))
    cdef int64_t row, num_ends = 0
    cdef list facts = []
    cdef Tally tally
    if not ends:
        raise MemoryError()
    try:
        for row in range(0, rows.view.shape[0], micro_batch_size):
            tally = walk_micro_batch(
                marks_of_row(<const uint8_t*>rows.view.buf, row, seq_len),
                micro_batch_size,
                kept,
                seq_len,
                ends + num_ends,
            )
            facts.append((num_kept - tally.num_ignored, tally.num_segments, tally.longest))
            num_ends += tally.num_segments
            min_segments = max(min_segments, tally.num_segments)
        return facts, padded_bounds(ends, facts, 1 + min_segments)
    finally:
        free(ends)


cdef array padded_bounds(const int32_t* ends, list facts, int64_t width):
    cdef array bounds = clone(NO_BOUNDS, len(facts) * width, False)
    cdef int32_t* to = <int32_t*>bounds.data.as_ints
    cdef int64_t i, num_segments
    for _, num_segments, _ in facts:
        to[0] = 0
        for i in range(1, width):
            to[i] = ends[min(i, num_segments) - 1]
        to += width
        ends += num_segments
    return bounds

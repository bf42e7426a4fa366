# From the bits that `Assembly` leaves in `segment_ends` to the bounds of a micro-batch's segments.

cdef extern from * nogil:
    int lowest_bit "__builtin_ctz" (unsigned int bits)

cdef struct Tally:
    int64_t num_segments
    int64_t longest
    int64_t num_counted


cdef inline int64_t next_end(const uint8_t* bits, int64_t start, int64_t seq_len) noexcept nogil:
    """The first position from `start` on whose bit is set, or at least `seq_len`."""
    cdef uint64_t word
    while start < seq_len:
        if bits[start >> 3] >> (start & 7):
            return start + lowest_bit(bits[start >> 3] >> (start & 7))
        start = (start | 7) + 1
        while start + 64 <= seq_len:
            memcpy(&word, bits + (start >> 3), sizeof(word))
            if word:
                break
            start += 64
    return start


cdef Tally walk_micro_batch(
    const uint8_t* bits,
    int64_t num_rows,
    const uint8_t* is_counted,
    int64_t seq_len,
    int32_t* bounds,
    int64_t num_bounds,
) noexcept nogil:
    cdef Tally tally = Tally(0, 0, 0)
    cdef int64_t i, row, start, end, stop
    for row in range(num_rows):
        start = 0
        while start < seq_len:
            end = next_end(bits + row * ((seq_len + 7) // 8), start, seq_len)
            stop = min(end + 1, seq_len)
            tally.num_segments += 1
            tally.longest = max(tally.longest, stop - start)
            tally.num_counted += end < seq_len and is_counted[end] != 0
            if tally.num_segments < num_bounds:
                bounds[tally.num_segments] = <int32_t>(row * seq_len + stop)
            start = stop
    for i in range(tally.num_segments + 1, num_bounds):
        bounds[i] = <int32_t>(num_rows * seq_len)
    if num_bounds:
        bounds[0] = 0
    return tally


def segment_bounds(segment_ends, is_counted, int64_t micro_batch_size, cu_seqlens):
    """For each micro-batch: its segments, the longest, and its bits at a place that `is_counted`.

    `is_counted` has a byte for each position of a row. Unless `cu_seqlens` is None, each of its
    rows gets 0, the end of every segment, and then the total again, as far as there is room.
    """
    cdef Held bits = hold(segment_ends, 2, 1, 0), counted = hold(is_counted, 1, 1, 0)
    cdef Held bounds = Held.__new__(Held)
    cdef int64_t micro, seq_len = counted.view.shape[0], row_bytes = bits.view.shape[1]
    cdef int64_t num_bounds = 0
    cdef Tally tally
    require(seq_len > 0 and row_bytes == (seq_len + 7) // 8, "each position must have a bit")
    require(0 < micro_batch_size <= INT32_MAX // seq_len, "a micro-batch must fit in 31 bits")
    require(bits.view.shape[0] % micro_batch_size == 0, "rows must make whole micro-batches")
    cdef int64_t num_micros = bits.view.shape[0] // micro_batch_size
    if cu_seqlens is not None:
        bounds = hold(cu_seqlens, 2, sizeof(int32_t), PyBUF_WRITABLE)
        require(bounds.view.shape[0] == num_micros, "each micro-batch must have its bounds")
        num_bounds = bounds.view.shape[1]
    cdef Tally* tallies = <Tally*>calloc(num_micros + 1, sizeof(Tally))
    if not tallies:
        raise MemoryError()
    with nogil:
        for micro in range(num_micros):
            tallies[micro] = walk_micro_batch(
                <const uint8_t*>bits.view.buf + micro * micro_batch_size * row_bytes,
                micro_batch_size,
                <const uint8_t*>counted.view.buf,
                seq_len,
                <int32_t*>bounds.view.buf + micro * num_bounds if num_bounds else NULL,
                num_bounds,
            )
    try:
        return [
            (tally.num_segments, tally.longest, tally.num_counted) for tally in tallies[:num_micros]
        ]
    finally:
        free(tallies)

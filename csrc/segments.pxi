# From the marks that `Assembly` writes to each micro-batch's `cu_seqlens` and counts.

cdef extern from * nogil:
    int count_bits "__builtin_popcountll" (unsigned long long bits)

cdef enum:
    FEW_POSITIONS = 1 << 20  # up to so many, the walk keeps the GIL

cdef struct Walk:
    const uint8_t* marks
    const uint8_t* columns
    int64_t seq_len
    int64_t micro_batch_size
    int32_t* ends  # gets the end of each segment, counted from the start of its micro-batch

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


cdef void walk_micro_batches(Walk walk, Tally* tallies, int64_t num_micros) noexcept nogil:
    cdef int64_t micro, row, start, stop, num_bytes = plane_bytes(walk.seq_len)
    cdef const uint8_t* marks
    cdef Tally* tally
    for micro in range(num_micros):
        tally = &tallies[micro]
        for row in range(walk.micro_batch_size):
            marks = marks_of_row(walk.marks, micro * walk.micro_batch_size + row, walk.seq_len)
            tally.num_ignored += count_common_bits(marks + num_bytes, walk.columns, num_bytes)
            start = 0
            while start < walk.seq_len:
                stop = min(next_bit(marks, start, walk.seq_len) + 1, walk.seq_len)
                walk.ends[tally.num_segments] = <int32_t>(row * walk.seq_len + stop)
                tally.num_segments += 1
                tally.longest = max(tally.longest, stop - start)
                start = stop
        walk.ends += tally.num_segments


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
    cdef int64_t num_micros = rows.view.shape[0] // micro_batch_size
    cdef int64_t num_positions = rows.view.shape[0] * seq_len
    cdef Walk walk = Walk(<const uint8_t*>rows.view.buf, kept, seq_len, micro_batch_size, NULL)
    cdef Tally tally
    cdef Tally* tallies = <Tally*>calloc(num_micros + 1, sizeof(Tally))
    # Every position may end a segment. Memory that is not written to costs nothing.
    cdef int32_t* ends = <int32_t*>malloc((num_positions + 1) * sizeof(int32_t))
    try:
        if not tallies or not ends:
            raise MemoryError()
        walk.ends = ends
        if num_positions <= FEW_POSITIONS:
            walk_micro_batches(walk, tallies, num_micros)
        else:
            with nogil:
                walk_micro_batches(walk, tallies, num_micros)
        facts = []
        for tally in tallies[:num_micros]:
            facts.append((num_kept - tally.num_ignored, tally.num_segments, tally.longest))
            min_segments = max(min_segments, tally.num_segments)
        return facts, padded_bounds(ends, tallies, num_micros, 1 + min_segments)
    finally:
        free(tallies)
        free(ends)


cdef array padded_bounds(const int32_t* ends, const Tally* tallies, int64_t count, int64_t width):
    cdef array bounds = clone(NO_BOUNDS, count * width, False)
    cdef int32_t* to = <int32_t*>bounds.data.as_ints
    cdef int64_t i
    cdef Tally tally
    for tally in tallies[:count]:
        to[0] = 0
        for i in range(1, width):
            to[i] = ends[min(i, tally.num_segments) - 1]
        to += width
        ends += tally.num_segments
    return bounds

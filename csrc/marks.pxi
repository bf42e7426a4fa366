# A row's marks say what its tokens alone do not. They are two planes of bits and one more byte:
#
#     ends        a bit for each position, the lowest first: a segment ends here
#     no_target   a bit for each position: its target is -100
#     has_ends    1 if `ends` decides the segments, 0 if the delimiter does
#
# So marks that are all zero change nothing. rows/plan.py has the same layout.

cdef extern from * nogil:
    int lowest_bit "__builtin_ctzll" (unsigned long long bits)


cdef inline int64_t plane_bytes(int64_t seq_len) noexcept nogil:
    return (seq_len + 7) // 8


cdef inline int64_t marks_bytes(int64_t seq_len) noexcept nogil:
    return 2 * plane_bytes(seq_len) + 1


cdef inline const uint8_t* marks_of_row(
    const uint8_t* marks, Py_ssize_t row, int64_t seq_len
) noexcept nogil:
    return marks + row * marks_bytes(seq_len) if marks else NULL


cdef inline int64_t next_bit(const uint8_t* plane, int64_t start, int64_t seq_len) noexcept nogil:
    """The first position from `start` on whose bit is set, or at least `seq_len`."""
    cdef uint64_t word
    while start < seq_len:
        if plane[start >> 3] >> (start & 7):
            return start + lowest_bit(plane[start >> 3] >> (start & 7))
        start = (start | 7) + 1
        while start + 64 <= seq_len:
            memcpy(&word, plane + (start >> 3), sizeof(word))
            if word:
                break
            start += 64
    return start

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
                return start + lowest_bit(word)
            start += 64
    return start


cdef inline bint bit_at(const uint8_t* plane, int64_t position) noexcept nogil:
    return plane[position >> 3] >> (position & 7) & 1


cdef inline void set_bit(uint8_t* plane, int64_t position) noexcept nogil:
    plane[position >> 3] |= 1 << (position & 7)


cdef inline void mark_one_segment(uint8_t* marks, int64_t seq_len) noexcept nogil:
    """Marks by which the row is one segment, whatever delimiters it has."""
    memset(marks, 0, marks_bytes(seq_len))
    marks[marks_bytes(seq_len) - 1] = True


cdef void set_bits(uint8_t* plane, int64_t start, int64_t stop) noexcept nogil:
    while start < stop:
        if start & 7 == 0 and start + 8 <= stop:
            memset(plane + (start >> 3), 0xFF, (stop - start) >> 3)
            start += (stop - start) & ~7
        else:
            set_bit(plane, start)
            start += 1

# From the values of a loss mask to the marks of a row.

cdef int64_t first_bad_mask_value(const uint8_t* values, int64_t count) noexcept nogil:
    """The index of a value other than 0 and 1, or -1."""
    cdef uint8_t all_bits = 0
    cdef int64_t i
    for i in range(count):
        all_bits |= values[i]
    for i in range(count if all_bits > 1 else 0):
        if values[i] > 1:
            return i
    return -1


cdef void labels_to_mask(
    const uint8_t* labels, int item_bytes, int64_t count, uint8_t* values
) noexcept nogil:
    """A negative label masks its token. Labels are little-endian, so the last byte has the sign."""
    cdef int64_t i
    for i in range(count):
        values[i] = labels[(i + 1) * item_bytes - 1] < 128


cdef void mark_masked(uint8_t* no_target, const uint8_t* values, int64_t seq_len) noexcept nogil:
    """`values` has a 0 or 1 for each target, and then ones up to a multiple of 8."""
    cdef uint64_t eight
    cdef int64_t i
    for i in range(plane_bytes(seq_len)):
        memcpy(&eight, values + 8 * i, 8)
        # The product gathers the lowest bit of each byte in its highest byte.
        no_target[i] |= ~<uint8_t>(eight * 0x0102040810204080ULL >> 56)

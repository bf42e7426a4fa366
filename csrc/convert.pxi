# From a file's integers to the 2 or 4 bytes of a window. All are read as unsigned, so that one
# comparison with a limit also catches negative ids.

ctypedef fused item_t:
    uint8_t
    uint16_t
    uint32_t
    uint64_t


cdef void swap_bytes(uint8_t* data, int64_t count, int item_bytes) noexcept nogil:
    cdef int64_t _item
    cdef int i
    for _item in range(count):
        for i in range(item_bytes // 2):
            data[i], data[item_bytes - 1 - i] = data[item_bytes - 1 - i], data[i]
        data += item_bytes


cdef inline bint any_reaches(const item_t* items, int64_t count, item_t limit) noexcept nogil:
    cdef item_t found = 0
    cdef int64_t i
    for i in range(count):
        found |= -<item_t>(items[i] >= limit)
    return found != 0


cdef int64_t convert_items(
    const item_t* items, int64_t count, uint64_t id_limit, void* window, int width
) noexcept nogil:
    cdef item_t limit = <item_t>id_limit
    cdef int64_t i
    # If the limit does not fit in `item_t`, no item can reach it.
    if limit == id_limit and any_reaches(items, count, limit):
        for i in range(count):
            if items[i] >= limit:
                return i
    if <const void*>items == window:
        return -1
    if width == 2:
        for i in range(count):
            (<uint16_t*>window)[i] = <uint16_t>items[i]
    else:
        for i in range(count):
            (<uint32_t*>window)[i] = <uint32_t>items[i]
    return -1


cdef int64_t convert(
    const File* file, void* items, int64_t count, void* window, int width
) noexcept nogil:
    """Fill `window`, which may be `items` itself. Returns the index of a bad id, or -1."""
    if file.is_swapped:
        swap_bytes(<uint8_t*>items, count, file.item_bytes)
    if file.item_bytes == 1:
        return convert_items(<const uint8_t*>items, count, file.id_limit, window, width)
    if file.item_bytes == 2:
        return convert_items(<const uint16_t*>items, count, file.id_limit, window, width)
    if file.item_bytes == 4:
        return convert_items(<const uint32_t*>items, count, file.id_limit, window, width)
    return convert_items(<const uint64_t*>items, count, file.id_limit, window, width)

# Finding the documents around some tokens of a file, in few and wide reads of its index.
#
# A file's bounds are 0, then the `count` ends that its index stores, then its number of tokens.
# They are sorted, and two neighbours enclose a document.

from libc.math cimport sqrt

cdef enum:
    PROBE_ENDS = 256  # a read that only narrows the search
    WIDEST_MARGIN = 1024  # if a guess is less certain than this many ends, a probe comes first

cdef struct Index:  # of one token file
    const uint8_t* memory  # if the ends are there, and otherwise NULL
    int64_t file  # among the index files
    int64_t first_byte  # of the stored numbers, in that file or in the memory
    int64_t count
    int64_t num_tokens
    int64_t shift  # Megatron stores bytes, which this turns into tokens
    # Where a document may be several sequences, what is stored is the number of the sequence that
    # follows it, and the sequences' offsets start at this byte. Otherwise it is -1.
    int64_t offsets_byte
    int64_t num_sequences
    File* stored  # the index file, or NULL

cdef struct Buffer:
    void* data
    int64_t num_bytes

cdef struct Searcher:  # belongs to one thread
    PyObject* fetched  # a dict from a range to its bytes, or NULL
    bint stops_at_miss
    Range last_range  # after a failure, the one to blame
    Buffer bounds
    Buffer offsets

cdef struct Bounds:
    const int64_t* values
    int64_t count
    int64_t first  # the number of `values[0]` among the file's bounds


cdef bint reserve(Buffer* buffer, int64_t count, int64_t item_bytes) noexcept nogil:
    """Make room for `count` items, and keep those that are there. False if memory is short."""
    if count <= buffer.num_bytes // item_bytes:
        return True
    if count > INT64_MAX // 2 // item_bytes:
        return False
    cdef int64_t num_bytes = (count + count // 2) * item_bytes
    cdef void* larger = realloc(buffer.data, num_bytes)
    if larger:
        buffer.data, buffer.num_bytes = larger, num_bytes
    return larger != NULL


cdef bint copy_fetched(const Searcher* searcher, void* to) noexcept with gil:
    cdef const char* data = fetched_bytes(<dict>searcher.fetched, searcher.last_range)
    if data:
        memcpy(to, data, searcher.last_range.num_bytes)
    return data != NULL


cdef int read_numbers(
    Searcher* searcher, const Index* index, int64_t offset_bytes, int64_t count, int64_t* to
) noexcept nogil:
    cdef int64_t num_bytes = count * sizeof(int64_t)
    cdef int descriptor, outcome
    searcher.last_range = Range(index.file, offset_bytes, num_bytes)
    if count == 0:
        return OK
    if index.memory:
        memcpy(to, index.memory + offset_bytes, num_bytes)
        return OK
    if searcher.fetched and copy_fetched(searcher, to):
        return OK
    cdef File* file = index.stored
    outcome = acquire(file, &descriptor)
    if outcome != OK:
        return outcome
    if searcher.stops_at_miss and not file.is_in_memory:
        outcome = OK if read_if_cached(descriptor, to, num_bytes, offset_bytes) else NOT_CACHED
    else:
        outcome = read_fully(descriptor, to, num_bytes, offset_bytes)
    release(file, descriptor)
    return outcome


cdef bint is_sorted(const int64_t* values, int64_t count) noexcept nogil:
    """Whether none is negative or below the one before it. Compilers vectorize this form."""
    cdef uint64_t signs = values[0]
    cdef int64_t i
    for i in range(1, count):
        signs |= <uint64_t>values[i] | (<uint64_t>values[i] - <uint64_t>values[i - 1])
    return signs >> 63 == 0


cdef int sequences_to_offsets(
    Searcher* searcher, const Index* index, int64_t* values, int64_t count
) noexcept nogil:
    if not is_sorted(values, count) or values[count - 1] > index.num_sequences:
        return BAD_INDEX
    cdef int64_t i, first = values[0], stop = min(values[count - 1] + 1, index.num_sequences)
    if not reserve(&searcher.offsets, stop - first + 1, sizeof(int64_t)):
        return NO_MEMORY
    cdef int64_t* offsets = <int64_t*>searcher.offsets.data
    cdef int outcome = read_numbers(
        searcher, index, index.offsets_byte + 8 * first, stop - first, offsets
    )
    offsets[stop - first] = <uint64_t>index.num_tokens << index.shift  # after the last sequence
    for i in range(count if outcome == OK else 0):
        values[i] = offsets[values[i] - first]
    return outcome


cdef int read_bounds(
    Searcher* searcher, const Index* index, int64_t first, int64_t count, int64_t* to
) noexcept nogil:
    """Bounds `first` and following, all of which are stored ones, in the index's own unit."""
    cdef int outcome = read_numbers(searcher, index, index.first_byte + 8 * (first - 1), count, to)
    if outcome == OK and count and index.offsets_byte >= 0:
        return sequences_to_offsets(searcher, index, to, count)
    return outcome


cdef bint shift_to_tokens(uint64_t* values, int64_t count, int shift) noexcept nogil:
    """Returns whether they are sorted, and whole tokens. One pass does all, as they may be many."""
    cdef uint64_t all_bits = 0, signs = 0
    cdef int64_t i
    for i in range(count - 1):
        all_bits, signs = all_bits | values[i], signs | (values[i + 1] - values[i])
        values[i] >>= shift
    values[count - 1] >>= shift
    return not (all_bits | signs) >> 63 and not all_bits & ((1 << shift) - 1)


cdef inline int64_t count_below(const int64_t* values, int64_t count, int64_t limit) noexcept nogil:
    """How many of `values`, which are sorted, are below `limit`."""
    cdef int64_t half, first = 0
    while count > 1:
        half = count // 2
        first += half if values[first + half - 1] < limit else 0
        count -= half
    return first + (count == 1 and values[first] < limit)


cdef int find_bounds(
    Searcher* searcher, const Index* index, int64_t start, int64_t stop, Bounds* found
) noexcept nogil:
    """The bounds from the last that is at most `start` to the first that is at least `stop`.

    Two known bounds enclose the tokens. Each round guesses by interpolation where between them
    the wanted ones are, and reads those with a margin. If that misses, it has found closer ones.
    """
    cdef int64_t low = 0, low_token = 0, high = index.count + 1, high_token = index.num_tokens
    cdef int64_t first, count, left, right, attempt = 0
    cdef double density, guess, last_guess, doubt, margin, widening = 1
    cdef bint may_probe = True
    cdef int64_t* values
    cdef int outcome
    while True:
        density = <double>(high - low) / (high_token - low_token)
        guess = low + (start - low_token) * density
        last_guess = low + (stop - low_token) * density
        doubt = 4 * sqrt(max(0.0, min(guess - low, high - last_guess)))  # the guess's likely error
        if may_probe and attempt >= 3 and attempt % 2:  # lengths are uneven: bisect at times
            guess = last_guess = (low + high) / 2.0
            margin = PROBE_ENDS / 2
        elif may_probe and doubt > WIDEST_MARGIN:
            last_guess, margin = guess, PROBE_ENDS / 2
        else:
            margin = (32 + doubt + (last_guess - guess) / 8) * widening
            widening *= 2
        first = max(low + 1, <int64_t>max(guess - margin, 0.0))
        count = max(0, min(high, <int64_t>min(last_guess + margin, <double>high)) - first)
        if not reserve(&searcher.bounds, count + 2, sizeof(int64_t)):
            return NO_MEMORY
        values = <int64_t*>searcher.bounds.data
        outcome = read_bounds(searcher, index, first, count, values + 1)
        if outcome != OK:
            return outcome
        values[0], values[count + 1] = low_token << index.shift, high_token << index.shift
        if not shift_to_tokens(<uint64_t*>values, count + 2, index.shift):
            return BAD_INDEX
        left = count_below(values, count + 2, start + 1) - 1
        right = count_below(values, count + 2, stop)
        if (left > 0 or first == low + 1) and (right <= count or first + count == high):
            found[0] = Bounds(values + left, right - left + 1, first + left - 1)
            return OK
        may_probe = left > 0 or right <= count  # otherwise this round has narrowed nothing
        if left > 0:
            low, low_token = first + left - 1, values[left]
        if right <= count:
            high, high_token = first + right - 1, values[right]
        attempt += 1

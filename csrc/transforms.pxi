# Changing compact rows in place. Their marks are complete, and segments stay where they are.

cdef struct Edited:  # one row
    uint8_t* tokens
    int width
    int64_t seq_len
    const uint8_t* ends
    uint8_t* no_target

cdef struct Cuts:  # how a segment is to be rearranged. batch/fill_in_the_middle.py has the same.
    int64_t row
    int64_t start  # of its tokens, without delimiters and padding
    int64_t stop
    int64_t middle  # where the middle and the suffix begin, counted from `start`
    int64_t suffix
    int64_t is_spm
    int64_t has_masked
    int64_t first_draw  # the random numbers below 2**32 that gave those two places
    int64_t second_draw

cdef struct RowFacts:  # what an edit may need to know of a row
    Draw draw
    const Task* searched  # for each of its pieces, in `window`, the documents that it overlaps
    Py_ssize_t num_searched
    uint8_t* scratch  # 8 bytes for each of its tokens


cdef inline uint32_t token_at(Edited row, int64_t i) noexcept nogil:
    return (<uint16_t*>row.tokens)[i] if row.width == 2 else (<uint32_t*>row.tokens)[i]


cdef inline bint is_blank(Edited row, int64_t i) noexcept nogil:
    """A 0 that is no target, as in padding or in an excluded document."""
    return token_at(row, i) == 0 and bit_at(row.no_target, max(0, i - 1))


cdef inline int64_t segment_stop(Edited row, int64_t start) noexcept nogil:
    """A segment that the row's end cuts off has the row's last target too."""
    return min(next_bit(row.ends, start, row.seq_len), row.seq_len) + 1


cdef int64_t blank(Edited row, int64_t start, int64_t stop) noexcept nogil:
    """These tokens become 0, and none is a target or has one. Returns how many are inputs."""
    start, stop = max(0, start), min(stop, row.seq_len + 1)
    if start >= stop:
        return 0
    memset(row.tokens + start * row.width, 0, (stop - start) * row.width)
    set_bits(row.no_target, max(0, start - 1), min(stop, row.seq_len))
    return min(stop, row.seq_len) - start


cdef inline bint repeats_at(Edited row, int64_t i, int64_t period) noexcept nogil:
    return token_at(row, i) == token_at(row, i + period) and not is_blank(row, i)


cdef bint has_run(
    Edited row, int64_t start, int64_t stop, int64_t period, int64_t count
) noexcept nogil:
    """Such a run has `needed` tokens in a row that equal a later one, so it looks at few."""
    cdef int64_t first, last, needed = (count - 1) * period, i = start + needed - 1
    stop -= period
    while i < stop:
        last = i
        if repeats_at(row, i, period):
            first, last = i, i + 1
            while first > start and repeats_at(row, first - 1, period):
                first -= 1
            while last < stop and last - first < needed and repeats_at(row, last, period):
                last += 1
            if last - first >= needed:
                return True
        i = last + needed
    return False


cdef inline int64_t bit_of_token(Edited row, int64_t i) noexcept nogil:
    """Which says whether it is a target. A segment's first has none, and goes by the second."""
    return i if i == 0 or bit_at(row.ends, i - 1) else i - 1


cdef inline bint has_masked(Edited row, int64_t start, int64_t stop) noexcept nogil:
    return next_bit(row.no_target, bit_of_token(row, start), stop - 1) < stop - 1


cdef bint choose_cuts(
    Edited row, Cuts* cuts, uint64_t key, double rate, double spm_rate, int64_t eot, int64_t bos
) noexcept nogil:
    """Whether the segment from `cuts.start` to `cuts.stop` is to be rearranged."""
    cdef int64_t i, room
    if (extend_key(key, 0) >> 11) >= rate * 2.0 ** 53:
        return False
    while cuts.stop > cuts.start and is_blank(row, cuts.stop - 1):
        cuts.stop -= 1
    if cuts.stop > cuts.start and token_at(row, cuts.stop - 1) == eot:
        cuts.stop -= 1
    elif cuts.stop <= row.seq_len and has_masked(row, cuts.start, cuts.stop):
        # A chat ends with the last token that has loss, whichever id that has.
        while cuts.stop > cuts.start + 1 and bit_at(row.no_target, cuts.stop - 2):
            cuts.stop -= 1
        cuts.stop -= 1
    cuts.start += cuts.stop > cuts.start and token_at(row, cuts.start) == bos
    room = cuts.stop - cuts.start - 3
    if room < 1:
        return False
    cuts.has_masked = has_masked(row, cuts.start, cuts.stop)
    i = cuts.start
    while i < cuts.stop - 1 and bit_at(row.no_target, i):
        i += 1
    cuts.is_spm = (extend_key(key, 1) >> 11) < spm_rate * 2.0 ** 53
    cuts.first_draw = min(extend_key(key, 2), extend_key(key, 3)) >> 32
    cuts.second_draw = max(extend_key(key, 2), extend_key(key, 3)) >> 32
    cuts.middle = cuts.first_draw * (room + 1) >> 32
    cuts.suffix = cuts.second_draw * (room + 1) >> 32
    return i < cuts.stop - 1  # without a target there is nothing to learn


cdef void rearrange(Edited row, Cuts cuts, const uint32_t* ids, uint8_t* scratch) noexcept nogil:
    """`ids` are those of the prefix, the middle and the suffix. A mask moves with its token."""
    cdef int64_t count = cuts.stop - cuts.start, width = row.width, at = cuts.start, i, part, bit
    cdef uint8_t* masked = scratch + count * width
    cdef int64_t prefix = 0 if cuts.is_spm else cuts.middle  # what stands before the suffix
    cdef int64_t firsts[3]
    cdef int64_t sizes[3]
    cdef uint32_t sentinels[3]
    firsts[:] = [0, cuts.suffix, prefix]
    sizes[:] = [prefix, count - 3 - cuts.suffix, cuts.suffix - prefix]
    sentinels[:] = [ids[0], ids[2], ids[1]]
    memcpy(scratch, row.tokens + cuts.start * width, count * width)
    masked[0] = bit_at(row.no_target, bit_of_token(row, cuts.start))
    for i in range(1, count if cuts.has_masked else 0):
        masked[i] = bit_at(row.no_target, cuts.start + i - 1)
    for part in range(3):
        if width == 2:
            (<uint16_t*>row.tokens)[at] = sentinels[part]
        else:
            (<uint32_t*>row.tokens)[at] = sentinels[part]
        memcpy(row.tokens + (at + 1) * width, scratch + firsts[part] * width, sizes[part] * width)
        for i in range(part == 0, sizes[part] + 1 if cuts.has_masked else 0):
            bit = at + i - 1  # a sentinel goes by the token after it
            row.no_target[bit >> 3] &= ~(1 << (bit & 7))
            row.no_target[bit >> 3] |= masked[firsts[part] + max(0, i - 1)] << (bit & 7)
        at += 1 + sizes[part]


@cython.auto_pickle(False)
cdef class Edit:
    """A built-in transform of one source."""

    cdef int64_t apply(self, Edited row, RowFacts facts) noexcept nogil:
        """Returns how many tokens it has touched."""
        return 0


@cython.final
@cython.auto_pickle(False)
cdef class Exclusion(Edit):
    """The tokens of the documents in `numbers`, which is sorted, become 0 and no target.

    `indexes` has the source's files, from `first_file` on. For each, `shifts` has what turns a
    document's number in the file into that in the source.
    """

    cdef Indexes indexes
    cdef Held shifts, numbers
    cdef int64_t first_file

    def __cinit__(self, Indexes indexes not None, int64_t first_file, shifts, numbers):
        self.indexes, self.first_file = indexes, first_file
        self.shifts, self.numbers = hold_numbers(shifts), hold_numbers(numbers)

    def search(self, pieces):
        """For the documents of a table of pieces: (row, file, offset, length, column)."""
        cdef array table = copy_of_numbers(pieces)
        cdef Py_ssize_t i, count = len(table) // 5
        cdef Search search = new_search(self, self.indexes, count, 1, None)
        cdef const int64_t* own
        for i in range(count):
            own = numbers_of(table) + 5 * i
            self.begin(&search.tasks[i], own[0], own[1], Placed(own[2], own[3], own[4]))
            require(search.tasks[i].outcome == TO_DO, "there are no such tokens")
        return search

    cdef void begin(self, Task* task, int64_t row, int64_t file, Placed piece) noexcept nogil:
        task.work, task.row, task.window = list_documents, row, piece
        task.file = file - self.first_file
        task.outcome = self.indexes.set_tokens(task, task.file, piece.offset, piece.length)

    cdef int64_t apply(self, Edited row, RowFacts facts) noexcept nogil:
        cdef const int64_t* listed = <const int64_t*>self.numbers.view.buf
        cdef int64_t i, number, at, start, total = 0, count = self.numbers.view.shape[0]
        cdef const Task* task
        cdef Placed document, piece
        for i in range(facts.num_searched):
            task, piece = &facts.searched[i], facts.searched[i].window
            if not 0 <= task.file < self.shifts.view.shape[0]:
                continue
            for document in task.pieces[:task.num_pieces]:
                number = document.column + (<const int64_t*>self.shifts.view.buf)[task.file]
                at, start = count_below(listed, count, number), document.offset - piece.offset
                if at < count and listed[at] == number:
                    total += blank(
                        row,
                        piece.column + max(start, 0),
                        piece.column + min(start + document.length, piece.length),
                    )
        return total


@cython.final
@cython.auto_pickle(False)
cdef class RepeatMasker(Edit):
    cdef int64_t min_count, max_period

    def __cinit__(self, int64_t min_count, int64_t max_period):
        require(min_count > 1, "a run has two repeats or more")
        self.min_count, self.max_period = min_count, max_period

    cdef int64_t apply(self, Edited row, RowFacts facts) noexcept nogil:
        cdef int64_t stop, period, start = 0, total = 0
        while start < row.seq_len:
            stop = min(segment_stop(row, start), row.seq_len)
            for period in range(1, min(self.max_period, (stop - start) // self.min_count) + 1):
                if has_run(row, start, stop, period, self.min_count):
                    set_bits(row.no_target, start, stop)
                    total += stop - start
                    break
            start = stop
        return total


@cython.final
@cython.auto_pickle(False)
cdef class MiddleFiller(Edit):
    """It cuts between tokens. `ids` are those of the prefix, the middle and the suffix."""

    cdef uint64_t key
    cdef double rate, spm_rate
    cdef int64_t eot, bos
    cdef uint32_t ids[3]

    def __cinit__(self, uint64_t key, double rate, double spm_rate, int64_t eot, int64_t bos, ids):
        self.key, self.rate, self.spm_rate, self.eot, self.bos = key, rate, spm_rate, eot, bos
        self.ids[0], self.ids[1], self.ids[2] = ids

    cdef bint choose_next(self, Edited row, Draw draw, int64_t* start, Cuts* cuts) noexcept nogil:
        """Finds the first segment from `start` on that is to be rearranged, and moves past it."""
        cdef uint64_t key, row_key = extend_key(extend_key(self.key, draw.pass_index), draw.number)
        while start[0] < row.seq_len:
            key = extend_key(row_key, start[0])
            cuts.start, cuts.stop = start[0], segment_stop(row, start[0])
            start[0] = cuts.stop
            if choose_cuts(row, cuts, key, self.rate, self.spm_rate, self.eot, self.bos):
                return True
        return False

    cdef int64_t apply(self, Edited row, RowFacts facts) noexcept nogil:
        cdef int64_t start = 0, total = 0
        cdef Cuts cuts
        cuts.row = 0
        while self.choose_next(row, facts.draw, &start, &cuts):
            rearrange(row, cuts, self.ids, facts.scratch)
            total += min(cuts.stop, row.seq_len) - cuts.start
        return total


cdef RowFacts facts_of(
    int64_t row, Draw draw, const Task* searched, Py_ssize_t count, uint8_t* scratch
) noexcept nogil:
    """`searched` has the pieces of all rows, by rising row."""
    cdef Py_ssize_t middle, low = 0, high = count
    while low < high:
        middle = (low + high) // 2
        if searched[middle].row < row:
            low = middle + 1
        else:
            high = middle
    while high < count and searched[high].row == row:
        high += 1
    if low:
        searched += low
    return RowFacts(draw, searched, high - low, scratch)

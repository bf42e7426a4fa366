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


cdef inline uint32_t token_at(Edited row, int64_t i) noexcept nogil:
    return (<uint16_t*>row.tokens)[i] if row.width == 2 else (<uint32_t*>row.tokens)[i]


cdef inline bint is_blank(Edited row, int64_t i) noexcept nogil:
    """A 0 that is no target, as in padding or in an excluded document."""
    return token_at(row, i) == 0 and bit_at(row.no_target, max(0, i - 1))


cdef inline int64_t segment_stop(Edited row, int64_t start) noexcept nogil:
    """A segment that the row's end cuts off has the row's last target too."""
    return min(next_bit(row.ends, start, row.seq_len), row.seq_len) + 1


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


cdef bint choose_cuts(
    Edited row, Cuts* cuts, uint64_t key, double rate, double spm_rate, int64_t eot, int64_t bos
) noexcept nogil:
    """Whether the segment from `cuts.start` to `cuts.stop` is to be rearranged."""
    cdef int64_t i, room
    if (extend_key(key, 0) >> 11) >= rate * 2.0 ** 53:
        return False
    while cuts.stop > cuts.start and is_blank(row, cuts.stop - 1):
        cuts.stop -= 1
    cuts.stop -= cuts.stop > cuts.start and token_at(row, cuts.stop - 1) == eot
    cuts.start += cuts.stop > cuts.start and token_at(row, cuts.start) == bos
    room = cuts.stop - cuts.start - 3
    if room < 1:
        return False
    cuts.has_masked = next_bit(row.no_target, cuts.start, cuts.stop - 1) < cuts.stop - 1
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
    for i in range(count if cuts.has_masked else 0):  # the first token goes by the second
        masked[i] = bit_at(row.no_target, cuts.start + max(0, i - 1))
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


@cython.final
@cython.auto_pickle(False)
cdef class RowEditor:
    """For some rows' `tokens`, as bytes, and `marks`. A change returns how many it has touched."""

    cdef Held tokens, marks
    cdef int64_t num_rows
    cdef Edited first

    def __cinit__(self, tokens not None, marks not None, int64_t seq_len):
        require(0 < seq_len < INT32_MAX, "seq_len must be from 1 to 2**31 - 2")
        self.tokens = hold(tokens, 2, 1, PyBUF_WRITABLE)
        self.num_rows = self.tokens.view.shape[0]
        self.marks = hold_output(marks, 1, self.num_rows, marks_bytes(seq_len))
        cdef int width = 2 if self.tokens.view.shape[1] == 2 * (seq_len + 1) else 4
        require(self.tokens.view.shape[1] == width * (seq_len + 1), "a row has seq_len + 1 tokens")
        require(<size_t>self.tokens.view.buf % width == 0, "the tokens must be aligned")
        cdef uint8_t* ends = <uint8_t*>self.marks.view.buf
        cdef uint8_t* first = <uint8_t*>self.tokens.view.buf
        self.first = Edited(first, width, seq_len, ends, ends + plane_bytes(seq_len))

    cdef inline Edited row(self, int64_t number) noexcept nogil:
        cdef Edited row = self.first
        row.tokens += number * (row.seq_len + 1) * row.width
        row.ends += number * marks_bytes(row.seq_len)
        row.no_target += number * marks_bytes(row.seq_len)
        return row

    cdef array checked(self, values, Py_ssize_t num_columns):
        """A copy of a table, end to end, whose first column has the numbers of rows."""
        cdef array copy = copy_of_numbers(values)
        cdef Py_ssize_t i, count = len(copy)
        require(count % num_columns == 0, "a table is incomplete")
        for i in range(count // num_columns):
            require(0 <= numbers_of(copy)[i * num_columns] < self.num_rows, "no such row")
        return copy

    def blank(self, ranges):
        """For each (row, start, stop): its tokens become 0, and none is a target or has one."""
        cdef array table = self.checked(ranges, 3)
        cdef const int64_t* own = numbers_of(table)
        cdef int64_t i, start, stop, total = 0, count = len(table)
        cdef Edited row
        with nogil:
            for i in range(0, count, 3):
                row = self.row(own[i])
                start, stop = max(0, own[i + 1]), min(own[i + 2], row.seq_len + 1)
                if start < stop:
                    memset(row.tokens + start * row.width, 0, (stop - start) * row.width)
                    set_bits(row.no_target, max(0, start - 1), min(stop, row.seq_len))
                    total += min(stop, row.seq_len) - start
        return total

    def mask_repeats(self, rows, int64_t min_count, int64_t max_period):
        cdef array table = self.checked(rows, 1)
        cdef int64_t i, start, stop, period, total = 0, count = len(table)
        cdef Edited row
        require(min_count > 1, "a run has two repeats or more")
        with nogil:
            for i in range(count):
                row, start = self.row(numbers_of(table)[i]), 0
                while start < row.seq_len:
                    stop = min(segment_stop(row, start), row.seq_len)
                    for period in range(1, min(max_period, (stop - start) // min_count) + 1):
                        if has_run(row, start, stop, period, min_count):
                            set_bits(row.no_target, start, stop)
                            total += stop - start
                            break
                    start = stop
        return total

    def choose(self, draws, uint64_t key, double rate, double spm_rate, int64_t eot, int64_t bos):
        """For each (row, pass, number): the `Cuts` of its segments that are chosen, end to end."""
        cdef array table = self.checked(draws, 3)
        cdef const int64_t* own = numbers_of(table)
        cdef int64_t i, start, count = len(table), num_chosen = 0
        cdef uint64_t row_key, segment_key
        cdef Buffer chosen = Buffer(NULL, 0)
        cdef Cuts cuts
        cdef Edited row
        cdef bint has_room = True
        with nogil:
            for i in range(0, count, 3):
                row, start = self.row(own[i]), 0
                row_key = extend_key(extend_key(key, own[i + 1]), own[i + 2])
                while start < row.seq_len and has_room:
                    segment_key = extend_key(row_key, start)
                    cuts.row, cuts.start, cuts.stop = own[i], start, segment_stop(row, start)
                    start = cuts.stop
                    if choose_cuts(row, &cuts, segment_key, rate, spm_rate, eot, bos):
                        has_room = reserve(&chosen, num_chosen + 1, sizeof(Cuts))
                        if has_room:
                            (<Cuts*>chosen.data)[num_chosen] = cuts
                            num_chosen += 1
        cdef Found found = Found(chosen, num_chosen * (sizeof(Cuts) // sizeof(Placed)))
        return as_triples(&found, has_room)

    def rearrange(self, all_cuts, uint32_t prefix_id, uint32_t middle_id, uint32_t suffix_id):
        cdef array table = self.checked(all_cuts, sizeof(Cuts) // sizeof(int64_t))
        cdef const Cuts* cuts = <const Cuts*>numbers_of(table)
        cdef int64_t i, total = 0, count = len(table) * sizeof(int64_t) // sizeof(Cuts)
        cdef array scratch = new_numbers(self.first.seq_len + 1)
        cdef uint32_t ids[3]
        ids[:] = [prefix_id, middle_id, suffix_id]
        require(max(ids[0], ids[1], ids[2]) < 1ULL << 8 * self.first.width, "an id is too large")
        for i in range(count):
            require(
                0 <= cuts[i].start < cuts[i].stop <= self.first.seq_len + 1
                and 0 <= cuts[i].middle <= cuts[i].suffix <= cuts[i].stop - cuts[i].start - 3,
                "a cut is outside its segment",
            )
        with nogil:
            for i in range(count):
                rearrange(self.row(cuts[i].row), cuts[i], ids, <uint8_t*>numbers_of(scratch))
                total += min(cuts[i].stop, self.first.seq_len) - cuts[i].start
        return total

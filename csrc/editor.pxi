# What Python calls to change compact rows, where it reads them itself.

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

    def apply(self, Edit edit not None, draws, Search searched=None):
        """To each (row, pass, number) of `draws`. An `Exclusion` needs its finished search."""
        cdef array table = self.checked(draws, 3), scratch = new_numbers(self.first.seq_len + 1)
        cdef const int64_t* own = numbers_of(table)
        cdef const Task* tasks = searched.tasks if searched else NULL
        cdef int64_t i, total = 0, count = len(table), num_tasks = searched.count if searched else 0
        cdef Draw draw
        with nogil:
            for i in range(0, count, 3):
                draw = Draw(0, own[i + 1], own[i + 2], False)
                total += edit.apply(
                    self.row(own[i]),
                    facts_of(own[i], draw, tasks, num_tasks, <uint8_t*>numbers_of(scratch)),
                )
        return total

    def choose(self, MiddleFiller filler not None, draws):
        """For each (row, pass, number): the `Cuts` of its segments that are chosen, end to end."""
        cdef array table = self.checked(draws, 3)
        cdef const int64_t* own = numbers_of(table)
        cdef int64_t i, start, count = len(table), num_chosen = 0
        cdef Buffer chosen = Buffer(NULL, 0)
        cdef Cuts cuts
        cdef Draw draw
        cdef bint has_room = True
        with nogil:
            for i in range(0, count, 3):
                draw, cuts.row, start = Draw(0, own[i + 1], own[i + 2], False), own[i], 0
                while has_room and filler.choose_next(self.row(own[i]), draw, &start, &cuts):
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

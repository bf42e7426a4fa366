# From the number of a packed row to its group, and from the packed group to the row's pieces.

cdef struct Groups:  # some that follow each other in a file, and are alike. See rows/packed.py.
    int64_t first_row  # rows are numbered through the whole table
    int64_t place  # of the file among the indexes
    int64_t file
    int64_t first_token
    int64_t tokens_each
    int64_t rows_each
    int64_t is_exact  # the packer must fill exactly `rows_each`, and may cut pieces for that
    int64_t kept
    int64_t multiple


cdef int64_t lay_out_row(
    Placed* pieces, int64_t count, int64_t seq_len, int32_t multiple, uint8_t* marks
) noexcept nogil:
    """Give each piece its column, and mark it as a segment. Returns the row's cost.

    A piece of `seq_len + 1` tokens fills its row, and its document goes on after it.
    """
    cdef int64_t i, size, column = 0, cost = 0
    cdef uint8_t* no_target = marks + plane_bytes(seq_len)
    mark_one_segment(marks, seq_len)
    for i in range(count):
        pieces[i].column, size = column, rounded_up(min(pieces[i].length, seq_len), multiple)
        if pieces[i].length <= seq_len:
            set_bit(marks, column + size - 1)
            set_bits(no_target, column + pieces[i].length - 1, column + size)
        column, cost = column + size, cost + size * size
    set_bits(no_target, column, seq_len)
    return cost + (seq_len - column) * (seq_len - column)


cdef int find_packed_row(Worker* worker, Task* task, Bounds bounds) noexcept nogil:
    cdef Packer* packer = &worker.packer
    cdef int64_t i, count, seq_len = packer.seq_len
    cdef Piece piece
    if not task.marks:
        return pack(packer, bounds, &task.group, &task.stats)
    cdef int outcome = pack_one_row(packer, bounds, &task.group, task.row, &count)
    if outcome != OK:
        return outcome
    task.pieces = <Placed*>malloc((count + 1) * sizeof(Placed))
    if not task.pieces:
        return NO_MEMORY
    for i in range(count):
        piece = packer.pieces[i]
        task.pieces[i] = Placed(piece.offset, length_to_read(bounds, piece, seq_len), 0)
    task.num_pieces = count
    task.cost = lay_out_row(task.pieces, count, seq_len, task.group.multiple, task.marks)
    return OK


cdef int list_group(Worker* worker, Task* task, Bounds bounds) noexcept nogil:
    """All its pieces, each with its row in the group as the column."""
    cdef Packer* packer = &worker.packer
    cdef int64_t i
    cdef int outcome = pack(packer, bounds, &task.group, &task.stats)
    if outcome != OK:
        return outcome
    task.pieces = <Placed*>malloc((packer.num_pieces + 1) * sizeof(Placed))
    if not task.pieces:
        return NO_MEMORY
    for i in range(packer.num_pieces):
        task.pieces[i] = Placed(
            packer.pieces[i].offset, packer.pieces[i].length, packer.pieces[i].row
        )
    task.num_pieces = packer.num_pieces
    return OK


def lay_out_rows(rows, lengths, int64_t seq_len, marks):
    """For pieces that were chosen elsewhere, by rising row: their columns, and each row's cost.

    It fills `marks`.
    """
    require(0 < seq_len < INT32_MAX, "seq_len must be from 1 to 2**31 - 2")
    cdef Held held_rows = hold_numbers(rows), held_lengths = hold_numbers(lengths)
    cdef Py_ssize_t num_rows = len(marks), count = held_rows.view.shape[0], row, first, i = 0
    cdef Held held_marks = hold_output(marks, 1, num_rows, marks_bytes(seq_len))
    require(held_lengths.view.shape[0] == count, "each piece must have a row and a length")
    cdef array room = new_numbers(3 * count), columns = new_numbers(count)
    cdef array costs = new_numbers(num_rows)
    cdef Placed* pieces = <Placed*>numbers_of(room)
    cdef int64_t used, length
    with nogil:
        for row in range(num_rows):
            first, used = i, 0
            while i < count and (<int64_t*>held_rows.view.buf)[i] == row:
                length = pieces[i].length = (<int64_t*>held_lengths.view.buf)[i]
                if not 0 < length <= seq_len + 1:
                    break
                used += min(length, seq_len)
                if used > seq_len:
                    break
                i += 1
            numbers_of(costs)[row] = lay_out_row(
                pieces + first,
                i - first,
                seq_len,
                1,
                <uint8_t*>held_marks.view.buf + row * marks_bytes(seq_len),
            )
    require(i == count, "a piece is empty, out of order, or does not fit in its row")
    for i in range(count):
        numbers_of(columns)[i] = pieces[i].column
    return columns, costs


@cython.final
@cython.auto_pickle(False)
cdef class GroupFinder(RowFinder):
    """`groups` has a `Groups` in each row, by rising `first_row`.

    `first_rows` has each source's first. A search without marks finds only stats.
    """

    cdef Held first_rows, groups

    def __cinit__(self, Indexes indexes not None, first_rows, groups, int64_t seq_len):
        require(1 < seq_len < INT32_MAX // 4, "seq_len is out of range")
        self.indexes, self.seq_len, self.needs_marks = indexes, seq_len, True
        self.first_rows = hold_numbers(first_rows)
        self.groups = hold_table(groups, sizeof(Groups) // sizeof(int64_t))

    def groups_of(self, sources, passes, numbers):
        """A search for all pieces of the group of each row."""
        cdef Search search = self.search(sources, passes, numbers, None)
        cdef Py_ssize_t i
        for i in range(search.count):
            search.tasks[i].work = list_group
        return search

    cdef int begin(self, Draw draw, Task* task) noexcept nogil:
        if not 0 <= draw.source < self.first_rows.view.shape[0]:
            return BAD_PLACE
        cdef int64_t row = (<int64_t*>self.first_rows.view.buf)[draw.source] + draw.number
        cdef const Groups* table = <const Groups*>self.groups.view.buf
        cdef Py_ssize_t half, index = 0, count = self.groups.view.shape[0]
        while count > 1:
            half = count // 2
            index += half if table[index + half].first_row <= row else 0
            count -= half
        cdef Groups own = table[index]
        if not (
            0 <= own.first_row <= row
            and 0 <= own.first_token < 1LL << 58
            and 0 < own.tokens_each <= INT32_MAX - 2 * self.seq_len  # the packer counts in 31 bits
            and 0 < own.rows_each <= INT32_MAX // (self.seq_len if own.is_exact else 1)
            and (row - own.first_row) // own.rows_each < (1LL << 58) // own.tokens_each
            and own.kept >= 0
            and (own.multiple == 1 or own.multiple > 1 and not own.is_exact)
            and self.seq_len % own.multiple == 0
        ):
            return BAD_PLACE
        row -= own.first_row
        cdef int64_t start = own.first_token + row // own.rows_each * own.tokens_each
        task.work, task.file, task.row = find_packed_row, own.file, row % own.rows_each
        task.group = Group(0, 0, own.rows_each if own.is_exact else 0, own.kept, own.multiple)
        return self.indexes.set_tokens(task, own.place, start, own.tokens_each)

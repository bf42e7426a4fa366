# The rows of a source whose documents are shuffled, a pass at a time. docs/order.md specifies them.

cdef enum:
    # Of a pass's windows it keeps only where every so many documents start, and walks from there.
    STRIDE_OF_STARTS = 8
    FEW_PIECES = 16  # room for so many saves most rows from growing their buffer


@cython.final
@cython.auto_pickle(False)
cdef class Selection:
    """Document `i` is the tokens from `bounds[i * stride]` up to `bounds[i * stride + 1]`.

    Tokens count through a source's files, which start at `file_starts`. The first of those has the
    number `first_file` in plans. Neither array may change afterwards.
    """

    cdef Held held_bounds, held_starts
    cdef Bounds bounds, file_starts
    cdef int64_t stride, count, first_file

    def __cinit__(self, bounds, int64_t stride, file_starts, int64_t first_file):
        self.held_bounds, self.held_starts = hold_numbers(bounds), hold_numbers(file_starts)
        self.bounds, self.file_starts = as_bounds(self.held_bounds), as_bounds(self.held_starts)
        require(stride in (1, 2) and 0 <= first_file < INT32_MAX, "the stride must be 1 or 2")
        require(self.file_starts.values[0] == 0, "the first file must start at 0")
        self.stride, self.first_file = stride, first_file
        self.count = (self.bounds.count + stride - 2) // stride

    def stats(self, int64_t seq_len, int64_t kept):
        """Its `PackStats` at a `seq_len`, with the number of pieces in place of the rows."""
        cdef PackStats stats
        require(seq_len > 0 and kept >= 0, "seq_len must be positive")
        with nogil:
            stats = self.count_pieces(seq_len, kept, NULL)
        return stats.rows, stats.tokens, stats.documents, stats.overlong, 0

    cdef inline int64_t start(self, int64_t document) noexcept nogil:
        return self.bounds.values[document * self.stride]

    cdef inline int64_t length(self, int64_t document) noexcept nogil:
        return self.bounds.values[document * self.stride + 1] - self.start(document)

    cdef PackStats count_pieces(self, int64_t seq_len, int64_t kept, int32_t* sizes) noexcept nogil:
        """Unless `sizes` is NULL, it also counts the pieces of each length there."""
        cdef PackStats stats = PackStats(0, 0, 0, 0, 0)
        cdef int64_t i, length, num_full
        for i in range(self.count):
            length, num_full = self.length(i), 0
            stats.documents += length > 0
            if length > seq_len:
                stats.overlong += 1
                length = min(length, kept)
                num_full, length = length // seq_len, length % seq_len
            stats.rows += num_full + (length > 0)
            stats.tokens += num_full * seq_len + length
            if sizes:
                sizes[seq_len] += num_full
                sizes[length] += 1
        return stats


cdef Bounds as_bounds(Held held) except *:
    cdef Bounds bounds = Bounds(<const int64_t*>held.view.buf, held.view.shape[0], 0)
    require(bounds.count > 0 and is_sorted(bounds.values, bounds.count), "bounds must be sorted")
    require(bounds.values[bounds.count - 1] < 1LL << 58, "there are too many tokens")
    return bounds


cdef struct Found:  # pieces, or other triples, as they are collected
    Buffer buffer
    int64_t count


cdef bint collect(Found* found, Placed piece) noexcept nogil:
    if not reserve(&found.buffer, found.count + 1, sizeof(Placed)):
        return False
    (<Placed*>found.buffer.data)[found.count] = piece
    found.count += 1
    return True


cdef array as_triples(Found* found, bint has_succeeded):
    """It frees `found`."""
    cdef array triples
    try:
        if not has_succeeded:
            raise MemoryError()
        triples = new_numbers(3 * found.count)
        if found.count:
            memcpy(numbers_of(triples), found.buffer.data, found.count * sizeof(Placed))
        return triples
    finally:
        free(found.buffer.data)


@cython.internal
@cython.auto_pickle(False)
cdef class Pass:
    """It never changes once it is made, so any thread may use it."""

    cdef Selection selection
    cdef Feistel order
    cdef int64_t seq_len
    cdef readonly int64_t num_rows

    cdef int set_up(self, Selection selection, uint64_t key, int64_t seq_len) except -1:
        require(0 < seq_len < INT32_MAX and selection.count > 0, "it needs a seq_len and documents")
        self.selection, self.seq_len = selection, seq_len
        set_up_feistel(&self.order, selection.count, key)
        return 0

    cdef int64_t find_row(self, int64_t row, Found* found, uint8_t* marks) noexcept nogil:
        """Collect its pieces, and fill its marks. Returns its cost, or -1 if memory is short."""
        return -1

    cdef bint find_documents(self, Bounds documents, Found* found) noexcept nogil:
        return False

    def costs(self):
        """Of all its rows."""
        require(self.selection is not None, "it is no pass")
        cdef array costs = new_numbers(self.num_rows), marks = new_numbers(self.seq_len // 32 + 2)
        cdef Found found = Found(Buffer(NULL, 0), 0)
        cdef int64_t row, cost = 0
        with nogil:
            for row in range(self.num_rows):
                found.count = 0
                cost = numbers_of(costs)[row] = self.find_row(
                    row, &found, <uint8_t*>numbers_of(marks)
                )
                if cost < 0:
                    break
            free(found.buffer.data)
        if cost < 0:
            raise MemoryError()
        return costs

    def rows_of(self, documents):
        """The rows that have some of the selection's `documents`, which must be sorted.

        It returns triples, end to end: an index into `documents`, a first row, and how many.
        """
        cdef Held held = hold_numbers(documents)
        cdef Bounds wanted = as_bounds(held)
        cdef Found found = Found(Buffer(NULL, 0), 0)
        cdef bint has_succeeded
        require(self.selection is not None, "it is no pass")
        require(wanted.values[wanted.count - 1] < self.selection.count, "there is no such document")
        with nogil:
            has_succeeded = self.find_documents(wanted, &found)
        return as_triples(&found, has_succeeded)


@cython.final
@cython.auto_pickle(False)
cdef class WindowPass(Pass):
    """Windows of the documents in the order of `key`, laid end to end."""

    cdef int64_t* starts
    cdef int64_t num_starts
    cdef bint ignore_boundary_targets

    def __cinit__(
        self, Selection selection not None, uint64_t key, int64_t seq_len, bint ignores_targets
    ):
        cdef int64_t documents[LANES]
        cdef int64_t i, count, first = 0, total = 0
        self.set_up(selection, key, seq_len)
        self.ignore_boundary_targets = ignores_targets
        self.num_starts = (selection.count - 1) // STRIDE_OF_STARTS + 1
        self.starts = <int64_t*>malloc(self.num_starts * sizeof(int64_t))
        if not self.starts:
            raise MemoryError()
        with nogil:
            while first < selection.count:
                count = min(<int64_t>LANES, selection.count - first)
                permute_run(&self.order, first, count, documents)
                for i in range(count):  # apart, so that many misses of the cache overlap
                    documents[i] = selection.length(documents[i])
                for i in range(count):
                    if i % STRIDE_OF_STARTS == 0:
                        self.starts[(first + i) // STRIDE_OF_STARTS] = total
                    total += documents[i]
                first += count
        self.num_rows = max(0, total - 1) // seq_len

    def __dealloc__(self):
        free(self.starts)

    cdef int64_t find_row(self, int64_t row, Found* found, uint8_t* marks) noexcept nogil:
        cdef int64_t documents[STRIDE_OF_STARTS]
        cdef int64_t lengths[STRIDE_OF_STARTS]
        cdef int64_t seq_len = self.seq_len, i, count, length, skipped, size, cost = 0, column = 0
        cdef int64_t first = count_below(self.starts, self.num_starts, row * seq_len + 1) - 1
        cdef int64_t to_skip = row * seq_len - self.starts[first]
        first *= STRIDE_OF_STARTS
        mark_one_segment(marks, seq_len)
        while column <= seq_len and first < self.selection.count:
            count = min(<int64_t>STRIDE_OF_STARTS, self.selection.count - first)
            permute_run(&self.order, first, count, documents)
            first += count
            for i in range(count):
                lengths[i] = self.selection.length(documents[i])
            for i in range(count):
                skipped = min(to_skip, lengths[i])
                to_skip -= skipped
                length = min(lengths[i] - skipped, seq_len + 1 - column)
                if length <= 0:
                    continue
                if not collect(
                    found, Placed(self.selection.start(documents[i]) + skipped, length, column)
                ):
                    return -1
                if column:
                    set_bit(marks, column - 1)
                    if self.ignore_boundary_targets:
                        set_bit(marks + plane_bytes(seq_len), column - 1)
                size = min(length, seq_len - column)
                column, cost = column + length, cost + size * size
        return cost

    cdef bint find_documents(self, Bounds documents, Found* found) noexcept nogil:
        cdef int64_t i, place, earlier, start, length, first, last
        for i in range(documents.count):
            place = unpermuted(&self.order, documents.values[i])
            start = self.starts[place // STRIDE_OF_STARTS]
            for earlier in range(place - place % STRIDE_OF_STARTS, place):
                start += self.selection.length(permuted(&self.order, earlier))
            length = self.selection.length(documents.values[i])
            first, last = start // self.seq_len, (start + length - 1) // self.seq_len
            if length and not collect(found, Placed(i, first, last + 1 - first)):
                return False
        return True


@cython.final
@cython.auto_pickle(False)
cdef class PackedPass(Pass):
    """The documents in the order of `key`, packed into exactly `num_rows` rows.

    If it `may_cut` it always gets there. If not, and they take more, it has no rows. `stats` tells
    how many they have taken either way. `kept` and `multiple` are as in a `Group`.
    """

    cdef int32_t* firsts  # each row's first piece, and then the number of pieces
    cdef int64_t* offsets
    cdef int32_t* lengths
    cdef int32_t multiple
    cdef PackStats counted

    def __cinit__(
        self,
        Selection selection not None,
        uint64_t key,
        int64_t seq_len,
        int64_t kept,
        int64_t multiple,
        int64_t num_rows,
        bint may_cut,
    ):
        self.set_up(selection, key, seq_len)
        require(seq_len <= 1 << 24 and kept >= 0, "seq_len or kept is out of range")
        require(multiple == 1 or multiple > 1 and not may_cut, "multiple is out of range")
        require(seq_len % multiple == 0, "multiple must divide seq_len")
        cdef PackStats counted
        with nogil:
            counted = selection.count_pieces(seq_len, kept, NULL)
        require(0 <= num_rows <= counted.rows < INT32_MAX // 2, "each row needs a piece")
        require(not may_cut or 0 < counted.tokens <= num_rows * seq_len, "there are too few rows")
        cdef Group group = Group(0, 0, num_rows if may_cut else 0, kept, multiple)
        cdef Packer packer
        cdef bint has_succeeded
        memset(&packer, 0, sizeof(packer))
        packer.seq_len, self.multiple, self.counted = seq_len, multiple, counted
        with nogil:
            has_succeeded = lay_out(&packer, counted.rows + group.num_rows + 1, 0)
            if has_succeeded:
                self.list_pieces(&packer, kept)
                self.counted.rows = place_pieces(&packer, selection.bounds, &group, &self.counted)
            if has_succeeded and self.counted.rows <= num_rows:
                group.num_rows = num_rows
                fill_empty_rows(&packer, self.counted.rows, selection.bounds, &group, &self.counted)
                has_succeeded = self.keep_rows(&packer, num_rows)
            free(packer.memory.data)
        if not has_succeeded:
            raise MemoryError()

    def __dealloc__(self):
        free(self.firsts)
        free(self.offsets)
        free(self.lengths)

    @property
    def stats(self):
        cdef PackStats own = self.counted
        return own.rows, own.tokens, own.documents, own.overlong, own.cut

    cdef void list_pieces(self, Packer* packer, int64_t kept) noexcept nogil:
        """Those over half a row by falling length, then the others, all in the pass's order."""
        cdef int32_t* places = packer.counts
        cdef int64_t starts[LANES]
        cdef int64_t lengths[LANES]
        cdef int64_t seq_len = self.seq_len, i, count, start, size, length, first = 0, total = 0
        packer.num_pieces = self.selection.count_pieces(seq_len, kept, places).rows
        for size in range(seq_len, seq_len // 2, -1):
            total, places[size] = total + places[size], total
        places[0] = total  # for all short ones
        while first < self.selection.count:
            count = min(<int64_t>LANES, self.selection.count - first)
            permute_run(&self.order, first, count, starts)
            first += count
            for i in range(count):
                lengths[i] = self.selection.length(starts[i])
                starts[i] = self.selection.start(starts[i])
            for i in range(count):
                start, length = starts[i], lengths[i]
                if length > seq_len:
                    length = min(length, kept)
                while length:
                    size = min(length, seq_len)
                    total = size if 2 * size > seq_len else 0
                    packer.pieces[places[total]] = Piece(start, size, 0)
                    places[total] += 1
                    start, length = start + size, length - size

    cdef bint keep_rows(self, const Packer* packer, int64_t num_rows) noexcept nogil:
        """A counting sort by row, so a row's pieces stay in the order of placing."""
        cdef int64_t i, place, count = packer.num_pieces
        cdef Piece piece
        self.firsts = <int32_t*>calloc(num_rows + 2, sizeof(int32_t))
        self.offsets = <int64_t*>malloc((count + 1) * sizeof(int64_t))
        self.lengths = <int32_t*>malloc((count + 1) * sizeof(int32_t))
        if not (self.firsts and self.offsets and self.lengths):
            return False
        for i in range(count):
            self.firsts[packer.pieces[i].row + 2] += 1
        for i in range(num_rows):
            self.firsts[i + 2] += self.firsts[i + 1]
        for i in range(count):
            piece = packer.pieces[i]
            place = self.firsts[piece.row + 1]
            self.firsts[piece.row + 1] += 1
            self.offsets[place] = piece.offset
            self.lengths[place] = length_to_read(self.selection.bounds, piece, self.seq_len)
        self.num_rows = num_rows
        return True

    cdef int64_t find_row(self, int64_t row, Found* found, uint8_t* marks) noexcept nogil:
        cdef int64_t i, before = found.count
        for i in range(self.firsts[row], self.firsts[row + 1]):
            if not collect(found, Placed(self.offsets[i], self.lengths[i], 0)):
                return -1
        cdef Placed* pieces = <Placed*>found.buffer.data + before
        return lay_out_row(pieces, found.count - before, self.seq_len, self.multiple, marks)

    cdef bint find_documents(self, Bounds documents, Found* found) noexcept nogil:
        cdef int64_t row, i, offset, half, count, which, document
        for row in range(self.num_rows):
            for i in range(self.firsts[row], self.firsts[row + 1]):
                offset, which, count = self.offsets[i], 0, documents.count
                while count > 1:  # to the last of them that starts at or before the piece
                    half = count // 2
                    if self.selection.start(documents.values[which + half]) <= offset:
                        which += half
                    count -= half
                document = documents.values[which]
                if 0 <= offset - self.selection.start(document) < self.selection.length(document):
                    if not collect(found, Placed(which, row, 1)):
                        return False
        return True


@cython.final
@cython.auto_pickle(False)
cdef class PassFinder(RowFinder):
    """Finds rows in the passes of `made`, whose keys are a source and the index of its pass.

    It refuses a draw in the second half of a pass whose key is in `last_begun`, so that Python can
    begin to make the next.
    """

    cdef tuple passes
    cdef array keys  # for each of them, sorted: its source, its index, and whether it is the last

    def __cinit__(self, dict made not None, last_begun, int64_t seq_len):
        cdef list keys = sorted(made)
        cdef Pass own
        self.passes, self.keys = tuple([made[key] for key in keys]), array("q")
        for source, pass_index in keys:
            self.keys.extend((source, pass_index, (source, pass_index) in last_begun))
        for own in self.passes:
            require(own is not None and 0 < own.seq_len == seq_len, "a pass has another seq_len")
        self.seq_len, self.needs_marks = seq_len, True

    cdef int begin(self, Draw draw, Task* task) noexcept nogil:
        cdef const int64_t* key
        cdef PyObject* passes = <PyObject*>self.passes
        cdef Py_ssize_t middle, low = 0, high = size_of(passes)
        while low < high:
            middle = (low + high) // 2
            key = numbers_of(self.keys) + 3 * middle
            if key[0] == draw.source and key[1] == draw.pass_index:
                if key[2] and draw.is_late or not task.marks:
                    break
                return find_in_pass(<Pass>item_of(passes, middle), draw.number, task)
            if key[0] < draw.source or key[0] == draw.source and key[1] < draw.pass_index:
                low = middle + 1
            else:
                high = middle
        return BAD_PLACE


cdef int find_in_pass(Pass made, int64_t row, Task* task) noexcept nogil:
    cdef Found found = Found(Buffer(NULL, 0), 0)
    if not 0 <= row < made.num_rows:
        return BAD_PLACE
    reserve(&found.buffer, FEW_PIECES, sizeof(Placed))
    task.cost = made.find_row(row, &found, task.marks)
    task.pieces, task.num_pieces = <Placed*>found.buffer.data, found.count
    task.file, task.file_starts = made.selection.first_file, &made.selection.file_starts
    return OK if task.cost >= 0 else NO_MEMORY

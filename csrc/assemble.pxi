# From a compact row (seq_len + 1 tokens, and marks if it has any) to the fields of a row.

cdef extern from "assemble.h" nogil:
    enum: IGNORED_TARGET

    ctypedef struct Row:
        int64_t* input_ids
        int64_t* targets
        int32_t* segment_ids
        int64_t* position_ids
        uint8_t* segment_ends
        int64_t seq_len
        int64_t delimiter
        bint lookahead
        int64_t follower
        bint ignore_boundary_targets
        const uint8_t* ends
        const uint8_t* no_target
        bint is_cold

    ctypedef struct Progress:
        int64_t done
        int32_t segment
        int32_t position
        uint32_t largest

    bint set_up_avx2()
    void finish_stores()
    Progress assemble_avx2(const Row* row, const void* window, int width)

ctypedef fused token_t:
    uint16_t
    uint32_t

cdef enum:
    SCAN_BLOCK = 32
    CACHED_POSITIONS = 1 << 18  # the fields of more would not stay in a cache anyway

cdef bint uses_avx2 = set_up_avx2()

INSTRUCTION_SETS = ("portable", "avx2") if uses_avx2 else ("portable",)


def use_instruction_set(str name not None):
    """Assemble with one of `INSTRUCTION_SETS`. The last of them is the default."""
    global uses_avx2
    require(name in INSTRUCTION_SETS, f"this processor has {INSTRUCTION_SETS}, not {name!r}")
    uses_avx2 = name == "avx2"


cdef inline int64_t find_delimiter(
    const token_t* tokens, int64_t start, int64_t stop, int64_t delimiter
) noexcept nogil:
    """The first index that holds `delimiter`, or `stop`. Compilers vectorize the inner loop."""
    cdef token_t found, wanted = <token_t>delimiter
    cdef int i
    if wanted != delimiter:
        return stop
    while start + SCAN_BLOCK <= stop:
        found = 0
        for i in range(SCAN_BLOCK):
            found += tokens[start + i] == wanted
        if found:
            break
        start += SCAN_BLOCK
    while start < stop and tokens[start] != wanted:
        start += 1
    return start


cdef void drop_targets(Row row, int64_t start) noexcept nogil:
    """Masks and padding come in long runs, so it looks at 64 positions at a time."""
    cdef int64_t i
    cdef uint64_t word
    while start + 64 <= row.seq_len:
        memcpy(&word, row.no_target + start // 8, sizeof(word))
        if word == ~0ULL:
            for i in range(start, start + 64):
                row.targets[i] = IGNORED_TARGET
            word = 0
        while word:
            row.targets[start + lowest_bit(word)] = IGNORED_TARGET
            word &= word - 1
        start += 64
    for i in range(start, row.seq_len):
        if row.no_target[i >> 3] >> (i & 7) & 1:
            row.targets[i] = IGNORED_TARGET


cdef inline int64_t next_end(const Row* row, const token_t* window, int64_t start) noexcept nogil:
    """The first position from `start` on that ends a segment, or at least `seq_len`."""
    if row.ends:
        return next_bit(row.ends, start, row.seq_len)
    cdef int64_t end = find_delimiter(window + row.lookahead, start, row.seq_len, row.delimiter)
    while end < row.seq_len and 0 <= row.follower != window[end + 1]:
        end = find_delimiter(window + row.lookahead, end + 1, row.seq_len, row.delimiter)
    return end


cdef uint32_t assemble_portably(Row row, const token_t* window, Progress at) noexcept nogil:
    """Assemble the rest of a row, segment by segment. `at.done` is a multiple of 8."""
    cdef int64_t i, end, stop, start = at.done
    cdef int64_t segment_start = start - at.position
    cdef token_t largest = 0
    for i in range(start, row.seq_len + 1):
        largest = max(largest, window[i])
    if row.input_ids:
        for i in range(start, row.seq_len):
            row.input_ids[i] = window[i]
    if row.targets:
        for i in range(start, row.seq_len):
            row.targets[i] = window[i + 1]
        if row.no_target:
            drop_targets(row, start)
    if row.segment_ends and start < row.seq_len:
        memset(row.segment_ends + start // 8, 0, (row.seq_len - start + 7) // 8)
    while start < row.seq_len:
        end = next_end(&row, window, start)
        stop = min(end + 1, row.seq_len)
        if row.segment_ids:
            for i in range(start, stop):
                row.segment_ids[i] = at.segment
        if row.position_ids:
            for i in range(start, stop):
                row.position_ids[i] = i - segment_start
        if end < row.seq_len:
            if row.targets and row.ignore_boundary_targets:
                row.targets[end] = IGNORED_TARGET
            if row.segment_ends:
                row.segment_ends[end // 8] |= 1 << (end % 8)
        at.segment += 1
        start = segment_start = stop
    return max(at.largest, largest)


cdef void complete_marks(Row row) noexcept nogil:
    """The row's ends are written. Add which of its positions have no target."""
    cdef int64_t i, num_bytes = plane_bytes(row.seq_len)
    cdef uint8_t* no_target = row.segment_ends + num_bytes
    if row.ignore_boundary_targets:
        memcpy(no_target, row.segment_ends, num_bytes)
    else:
        memset(no_target, 0, num_bytes)
    if row.no_target:
        for i in range(num_bytes):
            no_target[i] |= row.no_target[i]
    row.segment_ends[2 * num_bytes] = True


cdef uint32_t assemble_row(
    Row row, Py_ssize_t index, const void* tokens, int width, const uint8_t* marks
) noexcept nogil:
    """Fill row `index` of the arrays whose first row is `row`. Returns the largest id in `tokens`.

    Every batch of the package is made here. `marks` may be NULL.
    """
    cdef Progress at = Progress(0, 0, 0, 0)
    cdef uint32_t largest
    if row.input_ids:
        row.input_ids += index * row.seq_len
    if row.targets:
        row.targets += index * row.seq_len
    if row.segment_ids:
        row.segment_ids += index * row.seq_len
    if row.position_ids:
        row.position_ids += index * row.seq_len
    if row.segment_ends:
        row.segment_ends += index * marks_bytes(row.seq_len)
    if marks:
        row.no_target = marks + plane_bytes(row.seq_len)
    if marks and marks[2 * plane_bytes(row.seq_len)]:
        row.ends, row.delimiter, row.ignore_boundary_targets = marks, -1, False
    if uses_avx2:
        at = assemble_avx2(&row, tokens, width)
    if width == 2:
        largest = assemble_portably(row, <const uint16_t*>tokens, at)
    else:
        largest = assemble_portably(row, <const uint32_t*>tokens, at)
    if row.segment_ends:
        complete_marks(row)
    return largest


@cython.final
@cython.auto_pickle(False)
cdef class Assembly:
    """The outputs of one batch, any of which may be None, and the rule that fills them.

    `marks` gets the complete marks of each row, with all that the delimiter has decided.
    `is_cold` says that the fields are in no cache, and will not be read soon.
    """

    cdef Row first_row
    cdef Py_ssize_t num_rows
    cdef Held input_ids, targets, segment_ids, position_ids, marks

    def __cinit__(
        self,
        Py_ssize_t num_rows,
        int64_t seq_len,
        int64_t eot_token_id,
        int64_t bos_token_id,
        bint ignore_boundary_targets,
        input_ids,
        targets,
        segment_ids,
        position_ids,
        marks,
        bint is_cold=False,
    ):
        require(num_rows >= 0, "num_rows must not be negative")
        require(0 < seq_len < INT32_MAX, "seq_len must be from 1 to 2**31 - 2")
        require(min(eot_token_id, bos_token_id) >= -1, "a delimiter must be a token id or -1")
        require(max(eot_token_id, bos_token_id) <= <int64_t>UINT32_MAX, "a delimiter is too large")
        self.num_rows = num_rows
        self.input_ids = hold_output(input_ids, sizeof(int64_t), num_rows, seq_len)
        self.targets = hold_output(targets, sizeof(int64_t), num_rows, seq_len)
        self.segment_ids = hold_output(segment_ids, sizeof(int32_t), num_rows, seq_len)
        self.position_ids = hold_output(position_ids, sizeof(int64_t), num_rows, seq_len)
        self.marks = hold_output(marks, 1, num_rows, marks_bytes(seq_len))
        self.first_row = Row(
            <int64_t*>self.input_ids.view.buf,
            <int64_t*>self.targets.view.buf,
            <int32_t*>self.segment_ids.view.buf,
            <int64_t*>self.position_ids.view.buf,
            <uint8_t*>self.marks.view.buf,
            seq_len,
            bos_token_id if eot_token_id < 0 else eot_token_id,
            eot_token_id < 0,
            -1 if eot_token_id < 0 else bos_token_id,
            ignore_boundary_targets,
            NULL,
            NULL,
            is_cold or num_rows * seq_len > CACHED_POSITIONS,
        )

    cdef bint has_fields(self) noexcept:
        cdef Row row = self.first_row
        return row.input_ids or row.targets or row.segment_ids or row.position_ids

    def fill(self, rows, tokens, marks):
        """Assemble row `rows[i]` from `tokens[i]`, which is bytes, and from `marks[i]` if any."""
        cdef Compact compact = Compact(rows, tokens, marks, self.first_row.seq_len, 1)
        compact.check_rows(self.num_rows)
        with nogil:
            compact.assemble(0, &self.first_row)


@cython.final
@cython.internal
@cython.auto_pickle(False)
cdef class Compact:
    """Compact rows of at least `num_steps` steps. Each step has one for each of `rows`."""

    cdef array rows
    cdef Held tokens, marks
    cdef Py_ssize_t count, row_bytes
    cdef int width

    def __cinit__(self, rows, tokens, marks, int64_t seq_len, Py_ssize_t num_steps):
        self.rows, self.tokens = copy_of_numbers(rows), hold(tokens, 2, 1, 0)
        self.count, self.row_bytes = len(self.rows), self.tokens.view.shape[1]
        self.marks = hold_rows(marks, 1, self.tokens.view.shape[0], marks_bytes(seq_len), 0)
        self.width = 2 if self.row_bytes == 2 * (seq_len + 1) else 4
        require(self.row_bytes == self.width * (seq_len + 1), "a row is seq_len + 1 tokens")
        require(self.tokens.view.shape[0] >= num_steps * self.count, "each row must have tokens")
        if self.count:
            require(<size_t>self.tokens.view.buf % self.width == 0, "the tokens must be aligned")

    cdef int check_rows(self, Py_ssize_t num_rows) except -1:
        cdef int64_t row
        for row in numbers_of(self.rows)[:self.count]:
            if not 0 <= row < num_rows:
                raise IndexError(f"row {row} is out of range for {num_rows} rows")
        return 0

    cdef void assemble(self, Py_ssize_t step, const Row* first_row) noexcept nogil:
        cdef Py_ssize_t i, first = step * self.count
        for i in range(self.count):
            assemble_row(
                first_row[0],
                numbers_of(self.rows)[i],
                <const uint8_t*>self.tokens.view.buf + (first + i) * self.row_bytes,
                self.width,
                marks_of_row(<const uint8_t*>self.marks.view.buf, first + i, first_row.seq_len),
            )
        finish_stores()

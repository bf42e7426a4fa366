# From a window of seq_len + 1 tokens to the fields of a row.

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
        bint ignore_boundary_targets

    ctypedef struct Progress:
        int64_t done
        int32_t segment
        int32_t position
        uint32_t largest

    bint set_up_avx2()
    Progress assemble_avx2(const Row* row, const void* window, int width)

ctypedef fused token_t:
    uint16_t
    uint32_t

cdef enum:
    SCAN_BLOCK = 32

cdef bint uses_avx2 = set_up_avx2()

INSTRUCTION_SETS = ("portable", "avx2") if uses_avx2 else ("portable",)


def use_instruction_set(str name not None):
    """Assemble with one of `INSTRUCTION_SETS`. The last of them is the default."""
    global uses_avx2
    require(name in INSTRUCTION_SETS, f"this processor has {INSTRUCTION_SETS}, not {name!r}")
    uses_avx2 = name == "avx2"


cdef inline int64_t find_delimiter(
    const token_t* marks, int64_t start, int64_t stop, int64_t delimiter
) noexcept nogil:
    """The first index that holds `delimiter`, or `stop`. Compilers vectorize the inner loop."""
    cdef token_t found, wanted = <token_t>delimiter
    cdef int i
    if wanted != delimiter:
        return stop
    while start + SCAN_BLOCK <= stop:
        found = 0
        for i in range(SCAN_BLOCK):
            found += marks[start + i] == wanted
        if found:
            break
        start += SCAN_BLOCK
    while start < stop and marks[start] != wanted:
        start += 1
    return start


cdef uint32_t assemble_portably(Row row, const token_t* window, Progress at) noexcept nogil:
    """Assemble the rest of a row, segment by segment. `at.done` is a multiple of 8."""
    cdef int64_t i, end, stop, start = at.done
    cdef int64_t segment_start = start - at.position
    cdef token_t largest = window[0]  # which a scan with lookahead has passed over
    for i in range(start, row.seq_len + 1):
        largest = max(largest, window[i])
    if row.input_ids:
        for i in range(start, row.seq_len):
            row.input_ids[i] = window[i]
    if row.targets:
        for i in range(start, row.seq_len):
            row.targets[i] = window[i + 1]
    if row.segment_ends and start < row.seq_len:
        memset(row.segment_ends + start // 8, 0, (row.seq_len - start + 7) // 8)
    while start < row.seq_len:
        end = find_delimiter(window + row.lookahead, start, row.seq_len, row.delimiter)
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


cdef uint32_t assemble_row(Row row, Py_ssize_t index, const void* window, int width) noexcept nogil:
    """Fill row `index` of the arrays whose first row is `row`. Returns the window's largest id."""
    cdef Progress at = Progress(0, 0, 0, 0)
    if row.input_ids:
        row.input_ids += index * row.seq_len
    if row.targets:
        row.targets += index * row.seq_len
    if row.segment_ids:
        row.segment_ids += index * row.seq_len
    if row.position_ids:
        row.position_ids += index * row.seq_len
    if row.segment_ends:
        row.segment_ends += index * ((row.seq_len + 7) // 8)
    if uses_avx2:
        at = assemble_avx2(&row, window, width)
    if width == 2:
        return assemble_portably(row, <const uint16_t*>window, at)
    return assemble_portably(row, <const uint32_t*>window, at)


cdef int width_of(const uint8_t[:, ::1] windows, int64_t seq_len) except -1:
    cdef Py_ssize_t width = windows.shape[1] // (seq_len + 1)
    require(
        width in (2, 4) and windows.shape[1] == width * (seq_len + 1),
        "a window is seq_len + 1 tokens of 2 or 4 bytes",
    )
    return width


@cython.final
@cython.auto_pickle(False)
cdef class Assembly:
    """The outputs of one batch, any of which may be None, and the rule that fills them.

    `segment_ends` gets a bit for each position, set where the next token starts a segment.
    """

    cdef Row first_row
    cdef Py_ssize_t num_rows
    cdef Held input_ids, targets, segment_ids, position_ids, segment_ends

    def __cinit__(
        self,
        Py_ssize_t num_rows,
        int64_t seq_len,
        int64_t delimiter,
        bint delimiter_opens,
        bint ignore_boundary_targets,
        input_ids,
        targets,
        segment_ids,
        position_ids,
        segment_ends,
    ):
        require(num_rows >= 0, "num_rows must not be negative")
        require(0 < seq_len < INT32_MAX, "seq_len must be from 1 to 2**31 - 2")
        require(-1 <= delimiter <= <int64_t>UINT32_MAX, "the delimiter must be a token id or -1")
        self.num_rows = num_rows
        self.input_ids = hold_output(input_ids, sizeof(int64_t), num_rows, seq_len)
        self.targets = hold_output(targets, sizeof(int64_t), num_rows, seq_len)
        self.segment_ids = hold_output(segment_ids, sizeof(int32_t), num_rows, seq_len)
        self.position_ids = hold_output(position_ids, sizeof(int64_t), num_rows, seq_len)
        self.segment_ends = hold_output(segment_ends, 1, num_rows, (seq_len + 7) // 8)
        self.first_row = Row(
            <int64_t*>self.input_ids.view.buf,
            <int64_t*>self.targets.view.buf,
            <int32_t*>self.segment_ids.view.buf,
            <int64_t*>self.position_ids.view.buf,
            <uint8_t*>self.segment_ends.view.buf,
            seq_len,
            delimiter,
            delimiter_opens,
            ignore_boundary_targets,
        )

    def fill(self, const uint8_t[:, ::1] windows not None, const int64_t[::1] rows not None):
        """Assemble row `rows[i]` from the bytes of `windows[i]`."""
        cdef int width = width_of(windows, self.first_row.seq_len)
        cdef Py_ssize_t i
        cdef int64_t row
        require(rows.shape[0] == windows.shape[0], "there must be a row for each window")
        require(<size_t>&windows[0, 0] % width == 0 if rows.shape[0] else True, "windows misalign")
        with nogil:
            for i in range(rows.shape[0]):
                row = rows[i]
                if not 0 <= row < self.num_rows:
                    with gil:
                        raise IndexError(f"row {row} is out of range for {self.num_rows} rows")
                assemble_row(self.first_row, row, &windows[i, 0], width)

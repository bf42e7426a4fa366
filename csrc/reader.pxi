# What Python calls to read a plan. It checks the arguments, and read.pxi does the work.

@cython.final
@cython.auto_pickle(False)
cdef class Reader:
    """Reads rows of `seq_len + 1` tokens, each `width` bytes wide, from `files`."""

    cdef Files files
    cdef int64_t seq_len
    cdef int width

    def __cinit__(self, Files files not None, int64_t seq_len, int width):
        require(0 < seq_len < INT32_MAX, "seq_len must be from 1 to 2**31 - 2")
        require(width in (2, 4), "width must be 2 or 4")
        require(files.largest_limit <= 1ULL << 8 * width, "every id must fit in the width")
        self.files, self.seq_len, self.width = files, seq_len, width

    cdef Job new_job(self) noexcept nogil:
        cdef Job job
        memset(&job, 0, sizeof(job))
        job.files, job.num_files = self.files.files, self.files.count
        job.seq_len, job.width = self.seq_len, self.width
        return job

    def read(
        self,
        plan,
        Assembly assembly=None,
        tokens=None,
        int num_threads=1,
        dict fetched=None,
        Py_ssize_t first_row=0,
        bint cached_first=True,
    ):
        """Read the rows of a `Plan` into the fields of `assembly`, or into `tokens`, or both.

        If any file has a mask, the plan must have marks, and masks are added to them. `fetched`
        has the bytes of ranges (file, offset, bytes) that are not to be read. With `cached_first`,
        threads start only at the first piece that is not in the page cache.

        It returns None, or for the first failure (piece, cause, detail, file, row to go on with).
        The detail of "id" and "mask" is an index into the piece, and that of "errno" its value.
        """
        source, _, row, file, offset, length, marks, column = plan
        cdef Py_ssize_t num_rows = len(source)
        cdef Held rows = hold_numbers(row), files = hold_numbers(file)
        cdef Held offsets = hold_numbers(offset), lengths = hold_numbers(length)
        cdef Held columns = rows if column is None else hold_numbers(column)
        cdef int marks_flags = PyBUF_WRITABLE if self.files.has_masks else 0
        cdef Held held_marks = hold_rows(marks, 1, num_rows, marks_bytes(self.seq_len), marks_flags)
        cdef Held held_tokens = hold_output(tokens, 1, num_rows, (self.seq_len + 1) * self.width)
        cdef Job job = self.new_job()
        job.num_pieces = rows.view.shape[0]
        job.row_of_piece = <const int64_t*>rows.view.buf
        job.file_of_piece = <const int64_t*>files.view.buf
        job.offset_of_piece = <const int64_t*>offsets.view.buf
        job.length_of_piece = <const int64_t*>lengths.view.buf
        if column is not None:
            job.column_of_piece = <const int64_t*>columns.view.buf
        job.marks, job.tokens = <uint8_t*>held_marks.view.buf, <uint8_t*>held_tokens.view.buf
        require(
            job.num_pieces == files.view.shape[0] == offsets.view.shape[0]
            and job.num_pieces == lengths.view.shape[0] == columns.view.shape[0],
            "each piece must have a row, a file, an offset and a length",
        )
        require(are_rising_rows(&job, num_rows), "the pieces must be in the order of their rows")
        require(num_threads > 0, "num_threads must be positive")
        require(0 <= first_row <= num_rows, "first_row is out of range")
        require(<size_t>job.tokens % self.width == 0, "the tokens must be aligned")
        require(marks is not None or not self.files.has_masks, "masks need marks to be added to")
        if assembly is not None:
            require(
                assembly.num_rows == num_rows and assembly.first_row.seq_len == self.seq_len,
                "the assembly must have these rows and this seq_len",
            )
            job.first_row = &assembly.first_row
        cdef Share whole = whole_job(&job, first_row, num_rows)
        cdef dict kept = dict(fetched) if fetched else None  # which no other thread can change
        if kept is not None:
            job.fetched = pointers_to_fetched(&job, kept)
        with nogil:
            run_job(&whole, num_threads, cached_first)
        free(job.fetched)
        return failure_of(&whole)


cdef bint are_rising_rows(const Job* job, Py_ssize_t num_rows) noexcept:
    cdef int64_t row = 0
    cdef Py_ssize_t piece
    for piece in range(job.num_pieces):
        if not row <= job.row_of_piece[piece] < num_rows:
            return False
        row = job.row_of_piece[piece]
    return True


cdef const char** pointers_to_fetched(const Job* job, dict fetched) except NULL:
    cdef Extent extent
    cdef Py_ssize_t i
    cdef const char** pointers = <const char**>calloc(2 * job.num_pieces + 1, sizeof(char*))
    if not pointers:
        raise MemoryError()
    for i in range(2 * job.num_pieces):
        if find_extent(job, i // 2, i % 2, &extent):
            pointers[i] = fetched_bytes(
                fetched, Range(extent.file - job.files, extent.offset_bytes, extent.num_bytes)
            )
    return pointers


cdef tuple failure_of(const Share* share):
    cdef const Job* job = share.job
    if share.outcome == OK:
        return None
    if share.outcome == BAD_PLACE:
        raise IndexError(
            f"{job.length_of_piece[share.piece]} tokens at {job.offset_of_piece[share.piece]} are "
            f"not in file {job.file_of_piece[share.piece]}, or do not fit in their row"
        )
    cause, detail = cause_of(share.outcome)
    if share.outcome == BAD_ID or share.outcome == BAD_MASK:
        detail = share.bad_index
    return share.piece, cause, detail, share.file - job.files, share.row

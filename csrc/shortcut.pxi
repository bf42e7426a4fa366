# The stations of a step, called one after the other with no Python objects between them. For a call
# that reads a few rows, making those objects would take as long as reading one row.

cdef array NO_BYTES = array("B")


@cython.final
@cython.auto_pickle(False)
cdef class Shortcut:
    """For a stream of windows in local files. `rule` is its `RowRule`."""

    cdef Schedule schedule
    cdef WindowTable windows
    cdef Reader reader
    cdef Row rule  # with no outputs

    def __cinit__(
        self,
        Schedule schedule not None,
        WindowTable windows not None,
        Reader reader not None,
        rule,
    ):
        cdef Assembly no_rows = Assembly(0, *rule, None, None, None, None, None)
        self.schedule, self.windows, self.reader = schedule, windows, reader
        self.rule = no_rows.first_row
        require(self.rule.seq_len == reader.seq_len, "the rule must have the reader's seq_len")

    def fill(self, step, rows, batch):
        """Whether it has filled `batch`. If not, the long way does, or says what is wrong."""
        cdef array sources = self.schedule.row_numbers(step, rows)
        if sources is None:
            return False
        cdef Py_ssize_t i, count = len(sources)
        cdef Row row = self.rule
        cdef Held input_ids, targets, segment_ids, position_ids
        try:
            input_ids = hold_output(batch.input_ids, sizeof(int64_t), count, row.seq_len)
            targets = hold_output(batch.targets, sizeof(int64_t), count, row.seq_len)
            segment_ids = hold_output(batch.segment_ids, sizeof(int32_t), count, row.seq_len)
            position_ids = hold_output(batch.position_ids, sizeof(int64_t), count, row.seq_len)
        except (TypeError, ValueError):
            return False
        row.input_ids, row.targets = <int64_t*>input_ids.view.buf, <int64_t*>targets.view.buf
        row.segment_ids = <int32_t*>segment_ids.view.buf
        row.position_ids = <int64_t*>position_ids.view.buf

        cdef array room = new_numbers(6 * count)
        cdef int64_t* draws[3]
        cdef int64_t* pieces[4]
        draws[:] = [numbers_of(sources), numbers_of(room), numbers_of(room) + count]
        for i in range(4):
            pieces[i] = numbers_of(room) + (2 + i) * count
        self.schedule.draw(step, draws, count)
        if not self.windows.fill(draws[0], draws[2], count, pieces):
            return False

        cdef Job job = self.reader.empty_job()
        job.num_pieces, job.first_row = count, &row
        job.row_of_piece, job.file_of_piece = pieces[0], pieces[1]
        job.offset_of_piece, job.length_of_piece = pieces[2], pieces[3]
        cdef array marks
        if self.reader.files.has_masks:
            marks = clone(NO_BYTES, count * marks_bytes(row.seq_len), True)
            job.marks = <uint8_t*>marks.data.as_uchars
        cdef Share whole = share_of(&job, 0, count)
        with nogil:
            run_job(&whole, 1, False)
        return whole.outcome == OK

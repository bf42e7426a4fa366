# The stations of a step, called one after the other with no Python between them. That saves about
# two microseconds, which is a quarter of the time of a call that reads one row.

@cython.final
@cython.auto_pickle(False)
cdef class Shortcut:
    """For a stream of nothing but windows in local files. `rule` is its `RowRule`."""

    cdef Schedule schedule
    cdef WindowTable windows
    cdef FileTable files
    cdef object seq_len, delimiter, delimiter_opens, ignore_boundary_targets

    def __cinit__(
        self,
        Schedule schedule not None,
        WindowTable windows not None,
        FileTable files not None,
        rule,
    ):
        self.schedule, self.windows, self.files = schedule, windows, files
        self.seq_len, self.delimiter, self.delimiter_opens, self.ignore_boundary_targets = rule

    def fill(self, step, rows, batch):
        """Whether it has filled `batch`. If not, the long way does, or says what is wrong."""
        draws = self.schedule.draws(step, rows)
        if draws is None:
            return False
        source, pass_index, number = draws
        row, file, offset, length = self.windows.pieces(source, number)
        try:
            assembly = Assembly.__new__(
                Assembly,
                len(source),
                self.seq_len,
                self.delimiter,
                self.delimiter_opens,
                self.ignore_boundary_targets,
                batch.input_ids,
                batch.targets,
                batch.segment_ids,
                batch.position_ids,
                None,
            )
        except (TypeError, ValueError):
            return False
        plan = (source, pass_index, row, file, offset, length, None)
        return self.files.read(plan, assembly) is None

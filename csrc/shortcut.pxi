# The stations of a step, called one after the other with no Python between them. That saves about
# two microseconds, which is a quarter of the time of a call that reads one row.

@cython.final
@cython.auto_pickle(False)
cdef class Shortcut:
    """For a stream of windows in local files, without masks. `rule` is its `RowRule`."""

    cdef Schedule schedule
    cdef WindowTable windows
    cdef Reader reader
    cdef object seq_len, eot_token_id, bos_token_id, ignore_boundary_targets

    def __cinit__(
        self,
        Schedule schedule not None,
        WindowTable windows not None,
        Reader reader not None,
        rule,
    ):
        self.schedule, self.windows, self.reader = schedule, windows, reader
        self.seq_len, self.eot_token_id, self.bos_token_id, self.ignore_boundary_targets = rule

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
                self.eot_token_id,
                self.bos_token_id,
                self.ignore_boundary_targets,
                batch.input_ids,
                batch.targets,
                batch.segment_ids,
                batch.position_ids,
                None,
            )
        except (TypeError, ValueError):
            return False
        plan = (source, pass_index, row, file, offset, length, None, None)
        return self.reader.read(plan, assembly) is None

# From a source and the number of a window to its file and offset.

cdef struct Span:  # the tokens of a file that a source reads
    int64_t first_window  # windows are numbered through all sources, file after file
    int64_t file
    int64_t first_token
    int64_t place  # of the file among the indexes, if there are any


cdef inline const Span* span_of(
    const Span* spans, Py_ssize_t num_spans, int64_t window
) noexcept nogil:
    """The last span that starts at or before `window`. That skips spans without a window."""
    cdef Py_ssize_t half, index = 0
    while num_spans > 1:
        half = num_spans // 2
        index += half if spans[index + half].first_window <= window else 0
        num_spans -= half
    return &spans[index]


cdef int mark_window(Worker* worker, Task* task, Bounds bounds) noexcept nogil:
    cdef int64_t i, end, start = 0, seq_len = worker.packer.seq_len
    if task.marks:
        mark_one_segment(task.marks, seq_len)
    for i in range(1, bounds.count):
        end = min(bounds.values[i] - task.group.start, seq_len)
        task.cost += (end - start) * (end - start)
        start = end
        if task.marks and i < bounds.count - 1:
            set_bit(task.marks, end - 1)
            if task.ignore_boundary_targets:
                set_bit(task.marks + plane_bytes(seq_len), end - 1)
    return OK


@cython.final
@cython.auto_pickle(False)
cdef class WindowFinder(RowFinder):
    """`spans` has a `Span` in each row, and `first_windows` each source's first window.

    With `indexes`, it also looks up each window's documents, for its marks and its cost.
    """

    cdef Held first_windows, spans
    cdef bint ignore_boundary_targets

    def __cinit__(
        self, first_windows, spans, int64_t seq_len, Indexes indexes, bint ignore_boundary_targets
    ):
        require(0 < seq_len < INT32_MAX, "seq_len must be from 1 to 2**31 - 2")
        self.first_windows, self.spans = hold_numbers(first_windows), hold_table(spans, 4)
        self.seq_len, self.indexes, self.needs_marks = seq_len, indexes, indexes is not None
        self.ignore_boundary_targets = ignore_boundary_targets

    cdef int begin(self, Draw draw, Task* task) noexcept nogil:
        if not 0 <= draw.source < self.first_windows.view.shape[0]:
            return BAD_PLACE
        cdef int64_t window = (<int64_t*>self.first_windows.view.buf)[draw.source] + draw.number
        cdef const Span* spans = <const Span*>self.spans.view.buf
        cdef const Span* span = span_of(spans, self.spans.view.shape[0], window)
        cdef int64_t offset = span.first_token + (window - span.first_window) * self.seq_len
        task.file, task.window = span.file, Placed(offset, self.seq_len + 1, 0)
        task.pieces, task.num_pieces = &task.window, 1
        if self.indexes is None:
            if task.marks:
                memset(task.marks, 0, marks_bytes(self.seq_len))
            return OK
        task.work, task.ignore_boundary_targets = mark_window, self.ignore_boundary_targets
        return self.indexes.set_tokens(task, span.place, offset, self.seq_len + 1)

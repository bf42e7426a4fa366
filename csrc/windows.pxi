# From a source and the number of a window to its file and offset.

cdef struct Span:  # the tokens of a file that a source reads
    int64_t first_window  # windows are numbered through all sources, file after file
    int64_t file
    int64_t first_token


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


@cython.final
@cython.auto_pickle(False)
cdef class WindowTable:
    """`spans` has a row of (first_window, file, first_token) for each span of each source.

    `first_windows` has the number of each source's first window.
    """

    cdef Held first_windows, spans
    cdef int64_t seq_len

    def __cinit__(self, first_windows, spans, int64_t seq_len):
        self.first_windows, self.spans = hold_numbers(first_windows), hold_table(spans, 3)
        self.seq_len = seq_len

    def pieces(self, sources, numbers):
        """The row, file, offset and length of window `numbers[i]` of `sources[i]`, for each `i`."""
        cdef Held held_sources = hold_numbers(sources), held_numbers = hold_numbers(numbers)
        cdef Py_ssize_t count = held_sources.view.shape[0]
        require(held_numbers.view.shape[0] == count, "there must be a number for each source")
        cdef array rows = new_numbers(count), files = new_numbers(count)
        cdef array offsets = new_numbers(count), lengths = new_numbers(count)
        cdef const int64_t* source = <const int64_t*>held_sources.view.buf
        cdef const int64_t* number = <const int64_t*>held_numbers.view.buf
        cdef int64_t* columns[4]
        cdef bint has_succeeded
        columns[:] = [numbers_of(rows), numbers_of(files), numbers_of(offsets), numbers_of(lengths)]
        if count <= FEW_ROWS:
            has_succeeded = self.fill(source, number, count, columns)
        else:
            with nogil:
                has_succeeded = self.fill(source, number, count, columns)
        require(has_succeeded, "a source is out of range")
        return rows, files, offsets, lengths

    cdef bint fill(
        self, const int64_t* sources, const int64_t* numbers, Py_ssize_t count, int64_t** out
    ) noexcept nogil:
        cdef const int64_t* first_windows = <const int64_t*>self.first_windows.view.buf
        cdef const Span* span
        cdef int64_t source, window
        cdef Py_ssize_t i
        for i in range(count):
            source = sources[i]
            if not 0 <= source < self.first_windows.view.shape[0]:
                return False
            window = first_windows[source] + numbers[i]
            span = span_of(<const Span*>self.spans.view.buf, self.spans.view.shape[0], window)
            out[0][i] = i
            out[1][i] = span.file
            out[2][i] = span.first_token + (window - span.first_window) * self.seq_len
            out[3][i] = self.seq_len + 1
        return True

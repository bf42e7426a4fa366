# From the rows of a step to (source, file, offset, pass), in one call. docs/order.md specifies it.
#
# Windows are numbered through all sources, file after file.

from cpython.array cimport array, clone


cdef array NO_NUMBERS = array("q")

cdef enum:
    FEW_ROWS = 256  # are located in less time than it takes to get the GIL back from a thread

cdef struct SourceEntry:
    uint64_t key
    int64_t first_window
    int64_t num_windows

cdef struct FileEntry:
    int64_t first_window
    int64_t first_token

cdef struct Stretch:  # steps with one batch size and one mixture
    int64_t start_step
    int64_t first_sample
    int64_t batch_size
    const Node* nodes
    int64_t root
    const int64_t* carried  # turns the tree's count for a source into its draws


cdef inline Py_ssize_t file_of(
    const FileEntry* files, Py_ssize_t num_files, int64_t window
) noexcept nogil:
    """The last file that starts at or before `window`, which passes over those with no window."""
    cdef Py_ssize_t half, file = 0
    while num_files > 1:
        half = num_files // 2
        file += half if files[file + half].first_window <= window else 0
        num_files -= half
    return file


cdef inline bint is_int_up_to(number, int64_t most) except -1:
    return type(number) is int and 0 <= number <= most


cdef array plain_rows(rows, int64_t batch_size):
    """The row numbers in a fresh array, or None if they are out of range or in an unusual form."""
    cdef int64_t i, start = 0, stop = batch_size
    if type(rows) is list:
        for row in <list>rows:
            if not is_int_up_to(row, batch_size - 1):
                return None
        return array("q", rows)
    if rows is not None:
        if type(rows) is not slice and type(rows) is not range:
            return None
        if not (rows.step is None or type(rows.step) is int and rows.step == 1):
            return None
        if not (is_int_up_to(rows.start, batch_size) and is_int_up_to(rows.stop, batch_size)):
            return None
        start, stop = rows.start, rows.stop
    cdef array numbers = clone(NO_NUMBERS, max(0, stop - start), False)
    for i in range(start, stop):
        numbers.data.as_longlongs[i - start] = i
    return numbers


@cython.final
@cython.auto_pickle(False)
cdef class Order:
    """The tables of one stream, held so that a call need not look at them again.

    Each of `stretches` is (start_step, first_sample, batch_size, tree, carried), by rising step.
    """

    cdef list tables  # owns what the pointers point to
    cdef const SourceEntry* sources
    cdef const FileEntry* files
    cdef Stretch* stretches
    cdef Py_ssize_t num_sources, num_files, num_stretches
    cdef int64_t seq_len, num_steps, num_samples
    cdef uint64_t rows_key

    def __cinit__(
        self,
        sources,
        files,
        int64_t seq_len,
        uint64_t rows_key,
        tuple stretches not None,
        int64_t num_steps,
        int64_t num_samples,
    ):
        cdef Held source_table = hold_table(sources, 3), file_table = hold_table(files, 2)
        cdef Held nodes, draws
        cdef Stretch* stretch
        require(len(stretches) > 0, "there must be a stretch")
        self.tables = [source_table, file_table]
        self.sources = <const SourceEntry*>source_table.view.buf
        self.files = <const FileEntry*>file_table.view.buf
        self.num_sources, self.num_files = source_table.view.shape[0], file_table.view.shape[0]
        self.seq_len, self.rows_key = seq_len, rows_key
        self.num_steps, self.num_samples = num_steps, num_samples
        self.stretches = <Stretch*>calloc(len(stretches), sizeof(Stretch))
        if not self.stretches:
            raise MemoryError()
        for entry in stretches:
            stretch = &self.stretches[self.num_stretches]
            stretch.start_step, stretch.first_sample, stretch.batch_size, tree, carried = entry
            nodes, draws = hold_table(tree, 4), hold_numbers(carried)
            require(stretch.batch_size > 0, "a step must have a row")
            require(draws.view.shape[0] == self.num_sources, "each source has its carried draws")
            self.tables += [nodes, draws]
            stretch.nodes, stretch.root = <const Node*>nodes.view.buf, nodes.view.shape[0] - 1
            stretch.carried = <const int64_t*>draws.view.buf
            self.num_stretches += 1

    def __dealloc__(self):
        free(self.stretches)

    def locate(self, step, rows):
        """Four arrays, which are the standard library's because those are much quicker to make.

        Rows past the last sample get -1. It returns None, and leaves the words to the caller,
        unless `step` is an int and `rows` None, a list or a simple slice or range, all in range.
        """
        if not (self.num_steps > 0 and is_int_up_to(step, self.num_steps - 1)):
            return None
        cdef const Stretch* stretch = self.stretch_at(step)
        cdef array sources = plain_rows(rows, stretch.batch_size)
        if sources is None:
            return None
        cdef Py_ssize_t i, num_rows = len(sources)
        cdef int64_t steps_in = <int64_t>step - stretch.start_step
        cdef int64_t first_sample = stretch.first_sample + steps_in * stretch.batch_size
        require(0 <= first_sample < self.num_samples, "a step must have a sample")
        cdef long long* columns[4]
        cdef bint has_succeeded
        places = [sources] + [clone(NO_NUMBERS, num_rows, False) for i in range(3)]
        for i in range(4):
            columns[i] = (<array>places[i]).data.as_longlongs
        if num_rows <= FEW_ROWS:
            has_succeeded = self.fill(stretch, first_sample, columns, num_rows)
        else:
            with nogil:
                has_succeeded = self.fill(stretch, first_sample, columns, num_rows)
        require(has_succeeded, "the tables are unsound")
        return places

    cdef const Stretch* stretch_at(self, int64_t step) noexcept:
        cdef Py_ssize_t half, index = 0, count = self.num_stretches
        while count > 1:
            half = count // 2
            index += half if self.stretches[index + half].start_step <= step else 0
            count -= half
        return &self.stretches[index]

    cdef bint fill(
        self, const Stretch* stretch, int64_t first_sample, long long** out, Py_ssize_t num_rows
    ) noexcept nogil:
        """`out[0]` comes with the row numbers. Returns whether the tables are sound."""
        cdef int64_t num_samples = min(stretch.batch_size, self.num_samples - first_sample)
        cdef int64_t sample, source, draw, pass_index, window
        cdef Py_ssize_t i, file
        cdef Feistel deal, shuffle
        cdef SourceEntry entry
        set_up_feistel(&deal, num_samples, extend_key(self.rows_key, first_sample))
        for i in range(num_rows):
            if not 0 <= out[0][i] < num_samples:
                out[0][i] = out[1][i] = out[2][i] = out[3][i] = -1
                continue
            sample = first_sample + permuted(&deal, out[0][i])
            source = source_of(stretch.nodes, stretch.root, self.num_sources, sample, &draw)
            if source < 0:
                return False
            entry = self.sources[source]
            draw += stretch.carried[source]
            if entry.num_windows <= 0 or draw < 0:
                return False
            pass_index = draw // entry.num_windows
            set_up_feistel(&shuffle, entry.num_windows, extend_key(entry.key, pass_index))
            window = entry.first_window + permuted(&shuffle, draw % entry.num_windows)
            file = file_of(self.files, self.num_files, window)
            window -= self.files[file].first_window
            out[0][i] = source
            out[1][i] = file
            out[2][i] = self.files[file].first_token + window * self.seq_len
            out[3][i] = pass_index
        return True

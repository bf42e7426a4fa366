# The row space of rows that follow document ends: packed rows, and windows with an index.

cdef struct Part:  # a row of the table that tokens/document_rows.py makes
    int64_t first_row  # rows are numbered through all parts
    int64_t file
    int64_t first_token  # of the span that the part belongs to
    int64_t num_tokens
    int64_t packing
    int64_t multiple
    int64_t group  # for whole documents each group is a part, since their rows must be counted

cdef struct Facts:  # of a row
    int64_t cost  # the sum of its segments' squared lengths
    Counts group

cdef struct Placed:
    int64_t offset
    int64_t length
    int64_t column

cdef struct Task:  # one row to find
    const Part* part
    int64_t row  # within the part
    uint8_t* marks  # all zero, or NULL
    Facts facts
    int outcome
    Range failed_range
    Placed* pieces
    int64_t num_pieces

cdef struct Finder:  # one thread's tasks
    const Index* indexes
    bint ignore_boundary_targets
    Task* task  # the next
    Task* stop
    Searcher searcher
    Packer packer


cdef inline void set_bit(uint8_t* plane, int64_t position) noexcept nogil:
    plane[position >> 3] |= 1 << (position & 7)


cdef void set_bits(uint8_t* plane, int64_t start, int64_t stop) noexcept nogil:
    while start < stop:
        if start & 7 == 0 and start + 8 <= stop:
            memset(plane + (start >> 3), 0xFF, (stop - start) >> 3)
            start += (stop - start) & ~7
        else:
            set_bit(plane, start)
            start += 1


cdef int find_window(Finder* finder, Task* task) noexcept nogil:
    cdef int64_t i, end, start = 0, seq_len = finder.packer.seq_len
    cdef const Part* part = task.part
    cdef Bounds bounds
    if task.row >= (part.num_tokens - 1) // seq_len:
        return BAD_PLACE
    cdef int64_t offset = part.first_token + task.row * seq_len
    cdef int outcome = find_bounds(
        &finder.searcher, &finder.indexes[part.file], offset, offset + seq_len + 1, &bounds
    )
    if outcome != OK:
        return outcome
    for i in range(1, bounds.count):
        end = min(bounds.values[i] - offset, seq_len)
        task.facts.cost += (end - start) * (end - start)
        start = end
        if task.marks and i < bounds.count - 1:
            set_bit(task.marks, end - 1)
            if finder.ignore_boundary_targets:
                set_bit(task.marks + plane_bytes(seq_len), end - 1)
    task.pieces = <Placed*>malloc(sizeof(Placed))
    if not task.pieces:
        return NO_MEMORY
    task.pieces[0], task.num_pieces = Placed(offset, seq_len + 1, 0), 1
    return OK


cdef Group group_of(const Part* part, int64_t seq_len, int64_t* row) noexcept nogil:
    """It also turns `row` from a row of the part into a row of the group."""
    cdef int64_t size = GROUP_ROWS * seq_len, last = max(1, part.num_tokens // size) - 1
    cdef int64_t number = min(part.group, last)
    if part.packing == BEST_FIT:
        number = min(row[0] // (GROUP_ROWS + 1), last)
        row[0] -= number * (GROUP_ROWS + 1)
    cdef int64_t start = part.first_token + number * size
    if number == last:
        size = part.num_tokens - number * size
    # A piece may start up to `seq_len - 1` tokens before its group, unless that is the only one.
    cdef int64_t most_tokens = size + (seq_len - 1 if last else 0)
    cdef int64_t num_rows = (most_tokens + seq_len - 1) // seq_len
    return Group(start, start + size, num_rows, part.packing, part.multiple)


cdef int find_packed_row(Finder* finder, Task* task) noexcept nogil:
    cdef Packer* packer = &finder.packer
    cdef int64_t i, size, start, count = 0, column = 0, row = task.row, seq_len = packer.seq_len
    cdef Group group = group_of(task.part, seq_len, &row)
    cdef uint8_t* no_target = task.marks + plane_bytes(seq_len) if task.marks else NULL
    cdef Bounds bounds
    cdef Piece piece
    cdef bint goes_on
    cdef int outcome = find_bounds(
        &finder.searcher, &finder.indexes[task.part.file], group.start, group.stop, &bounds
    )
    if outcome == OK:
        outcome = pack(packer, bounds, &group, &task.facts.group)
    if outcome != OK:
        return outcome
    for i in range(packer.num_pieces):
        if packer.pieces[i].row == row:
            packer.sorted[count] = packer.pieces[i]
            count += 1
    task.pieces = <Placed*>malloc((count + 1) * sizeof(Placed))
    if not task.pieces:
        return NO_MEMORY
    for i in range(count):
        piece = packer.sorted[i]
        start, size = group.start + piece.offset, rounded_up(piece.length, group.multiple)
        goes_on = piece.length == seq_len and not is_bound(bounds, start + seq_len)
        task.pieces[i] = Placed(start, piece.length + goes_on, column)
        if task.marks and not goes_on:
            set_bit(task.marks, column + size - 1)
            set_bits(no_target, column + piece.length - 1, column + size)
        task.facts.cost += size * size
        column += size
    if task.marks:
        set_bits(no_target, column, seq_len)
    task.facts.cost += (seq_len - column) * (seq_len - column)
    task.num_pieces = count
    return OK


cdef void* find_rows(void* argument) noexcept nogil:
    cdef Finder* finder = <Finder*>argument
    cdef Task* task
    while finder.task < finder.stop:
        task = finder.task
        if task.part.packing == WINDOWS:
            task.outcome = find_window(finder, task)
        else:
            task.outcome = find_packed_row(finder, task)
        task.failed_range = finder.searcher.last_range
        if task.outcome == NOT_CACHED:
            break
        finder.task += 1
    free(finder.searcher.bounds.data)
    free(finder.searcher.offsets.data)
    free(finder.packer.memory.data)
    return NULL


cdef void find_in_threads(Finder whole, int num_threads, bint cached_first) noexcept nogil:
    """With `cached_first`, threads start at the first part of an index that is not in the cache."""
    cdef Finder finders[MAX_THREADS]
    cdef int i
    finders[0] = whole
    finders[0].searcher.stops_at_miss = num_threads > 1
    if cached_first:
        find_rows(finders)
    cdef Task* first = finders[0].task
    cdef Py_ssize_t count = whole.stop - first
    num_threads = min(num_threads, count, <int>MAX_THREADS)
    for i in range(num_threads):
        finders[i] = whole
        finders[i].task = first + count * i // num_threads
        finders[i].stop = first + count * (i + 1) // num_threads
    run_in_threads(find_rows, finders, sizeof(Finder), num_threads)


@cython.final
@cython.auto_pickle(False)
cdef class DocumentRows:
    """`indexes` has an `Index` for each token file, in `files` or in `memory`.

    `parts` has a `Part` in each row, by rising `first_row`.
    """

    cdef Files files
    cdef Held memory, indexes, parts
    cdef int64_t seq_len
    cdef bint ignore_boundary_targets

    def __cinit__(
        self,
        Files files not None,
        memory,
        indexes,
        parts,
        int64_t seq_len,
        bint ignore_boundary_targets,
    ):
        self.files, self.memory = files, hold_numbers(memory)
        self.indexes, self.parts = hold_copy(indexes, 7), hold_copy(parts, 7)
        self.seq_len, self.ignore_boundary_targets = seq_len, ignore_boundary_targets
        require(0 < seq_len < INT32_MAX, "seq_len must be from 1 to 2**31 - 2")
        cdef Py_ssize_t i
        for i in range(self.indexes.view.shape[0]):
            require(self.is_sound_index(<Index*>self.indexes.view.buf + i), "an index is unsound")
        for i in range(self.parts.view.shape[0]):
            require(self.is_sound_part(<Part*>self.parts.view.buf + i), "a part is unsound")

    cdef bint is_sound_index(self, const Index* index) noexcept:
        if not -1 <= index.file < self.files.count:
            return False
        cdef int64_t size = self.memory.view.len
        if index.file >= 0:
            size = self.files.files[index.file].size_bytes
        return (
            0 <= index.first_byte <= size < 1LL << 52  # so that a double holds every count exactly
            and 0 <= index.count <= (size - index.first_byte) // 8
            and -1 <= index.offsets_byte <= size
            and 0 <= index.num_sequences <= (size - max(0, index.offsets_byte)) // 8
            and 0 <= index.num_tokens < 1LL << 58
            and 0 <= index.shift <= 3
        )

    cdef bint is_sound_part(self, const Part* part) noexcept:
        if not 0 <= part.file < self.indexes.view.shape[0]:
            return False
        cdef int64_t file_tokens = (<const Index*>self.indexes.view.buf)[part.file].num_tokens
        return (
            0 < part.num_tokens
            and 0 <= part.first_token <= file_tokens - part.num_tokens
            and WINDOWS <= part.packing <= WHOLE_DROP
            and (part.packing == WINDOWS or 1 < self.seq_len <= MAX_PACKED_SEQ_LEN)
            and (part.multiple == 1 or part.multiple > 1 and part.packing > BEST_FIT)
            and self.seq_len % part.multiple == 0
            and part.first_row >= 0
            and part.group >= 0
        )

    def find(self, rows, marks, facts, int num_threads, dict fetched not None):
        """Look up `rows`. It fills `facts`, and unless that is None `marks`.

        It returns (pieces, failures). The pieces are arrays of row, file, offset, length and
        column. A failure is (token file, cause, detail, range), where the range is (index file,
        offset, bytes). The caller may put those bytes into `fetched` and call again.
        """
        cdef Held numbers = hold_numbers(rows)
        cdef Py_ssize_t i, count = numbers.view.shape[0], row_bytes = marks_bytes(self.seq_len)
        cdef Held held_marks = hold_output(marks, 1, count, row_bytes)
        cdef Held held_facts = hold_output(facts, 8, count, sizeof(Facts) // 8)
        cdef uint8_t* first_marks = <uint8_t*>held_marks.view.buf
        require(facts is not None and num_threads > 0, "it needs facts, and a thread")
        cdef Task* tasks = <Task*>calloc(count + 1, sizeof(Task))
        if not tasks:
            raise MemoryError()
        cdef Finder whole
        memset(&whole, 0, sizeof(whole))
        whole.indexes, whole.task, whole.stop = <Index*>self.indexes.view.buf, tasks, tasks + count
        whole.ignore_boundary_targets = self.ignore_boundary_targets
        whole.packer.seq_len = self.seq_len
        whole.searcher.files = self.files.files
        whole.searcher.memory = <const uint8_t*>self.memory.view.buf
        whole.searcher.fetched = <PyObject*>fetched if fetched else NULL
        try:
            for i in range(count):
                self.set_up(&tasks[i], (<const int64_t*>numbers.view.buf)[i])
            with nogil:
                for i in range(count if first_marks else 0):
                    tasks[i].marks = first_marks + i * row_bytes
                    memset(tasks[i].marks, 0, row_bytes)
                    tasks[i].marks[row_bytes - 1] = True
                # Facts alone are asked of many rows at once, and packing those is worth threads.
                find_in_threads(whole, num_threads, first_marks != NULL)
                for i in range(count):
                    (<Facts*>held_facts.view.buf)[i] = tasks[i].facts
            return pieces_of(tasks, count), failures_of(tasks, count)
        finally:
            for i in range(count):
                free(tasks[i].pieces)
            free(tasks)

    cdef int set_up(self, Task* task, int64_t row) except -1:
        cdef const Part* parts = <const Part*>self.parts.view.buf
        cdef Py_ssize_t half, index = 0, count = self.parts.view.shape[0]
        while count > 1:
            half = count // 2
            index += half if parts[index + half].first_row <= row else 0
            count -= half
        require(row >= parts[index].first_row, "a row is out of range")
        task.part, task.row = &parts[index], row - parts[index].first_row
        return 0


cdef Held hold_copy(table, Py_ssize_t num_columns):
    """For a table that is checked once, and then trusted."""
    hold_table(table, num_columns)
    return hold_table(table.copy(), num_columns)


cdef tuple pieces_of(const Task* tasks, Py_ssize_t num_tasks):
    cdef Py_ssize_t row, i, count = 0
    for row in range(num_tasks):
        count += tasks[row].num_pieces
    cdef array rows = new_numbers(count), files = new_numbers(count), offsets = new_numbers(count)
    cdef array lengths = new_numbers(count), columns = new_numbers(count)
    count = 0
    for row in range(num_tasks):
        for i in range(tasks[row].num_pieces):
            numbers_of(rows)[count], numbers_of(files)[count] = row, tasks[row].part.file
            numbers_of(offsets)[count] = tasks[row].pieces[i].offset
            numbers_of(lengths)[count] = tasks[row].pieces[i].length
            numbers_of(columns)[count] = tasks[row].pieces[i].column
            count += 1
    return rows, files, offsets, lengths, columns


cdef list failures_of(const Task* tasks, Py_ssize_t num_tasks):
    cdef list failures = []
    cdef Range at
    cdef Py_ssize_t i
    for i in range(num_tasks):
        require(tasks[i].outcome != BAD_PLACE, "a row is out of range")
        if tasks[i].outcome != OK:
            cause, detail = cause_of(tasks[i].outcome)
            at = tasks[i].failed_range
            wanted = at.file, at.offset_bytes, at.num_bytes
            failures.append((tasks[i].part.file, cause, detail, wanted))
    return failures

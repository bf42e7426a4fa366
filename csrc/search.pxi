# Looking up many runs of tokens in their files' indexes, in threads. A search can be run again, and
# then does only the tasks that have missed a part of an index.

cdef struct Placed:
    int64_t offset
    int64_t length
    int64_t column

cdef struct Task:
    int (*work)(Worker*, Task*, Bounds) noexcept nogil  # what is done with its documents
    const Index* index  # or NULL, if there is nothing to look up
    Group group  # `start` and `stop` are the tokens to look up. The rest is for packing them.
    int64_t row  # of the group
    bint ignore_boundary_targets
    uint8_t* marks
    int outcome
    Range missed
    # What it has found:
    int64_t cost  # the sum of the squared lengths of the row's segments
    PackStats stats
    int64_t file  # the token file, as plans number it
    const Bounds* file_starts  # unless it is NULL, offsets count through the files from `file` on
    Placed* pieces
    int64_t num_pieces
    Placed window  # where `pieces` points for a row of one piece, to save an allocation

cdef struct Worker:  # one thread's tasks
    Task* task  # the next
    Task* stop
    Searcher searcher
    Packer packer

cdef enum:
    CHECKED_INDEXES = 251


cdef void free_pieces(Task* tasks, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        if tasks[i].pieces != &tasks[i].window:
            free(tasks[i].pieces)
            tasks[i].pieces, tasks[i].num_pieces = NULL, 0


cdef Py_ssize_t count_pieces(const Task* tasks, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i, total = 0
    for i in range(count):
        total += tasks[i].num_pieces
    return total


cdef void list_pieces(const Task* tasks, Py_ssize_t count, int64_t** to) noexcept nogil:
    """Into five arrays: the task, file, offset, length and column of each piece."""
    cdef Py_ssize_t row, file, done = 0
    cdef const Bounds* starts
    cdef Placed piece
    for row in range(count):
        starts, file = tasks[row].file_starts, 0
        for piece in tasks[row].pieces[:tasks[row].num_pieces]:
            if starts:
                file = max(0, count_below(starts.values, starts.count, piece.offset + 1) - 1)
                piece.offset -= starts.values[file]
            to[0][done], to[1][done], to[2][done] = row, tasks[row].file + file, piece.offset
            to[3][done], to[4][done] = piece.length, piece.column
            done += 1


cdef void* do_tasks(void* argument) noexcept nogil:
    cdef Worker* worker = <Worker*>argument
    cdef Task* task
    cdef Bounds bounds
    while worker.task < worker.stop:
        task = worker.task
        if task.outcome != OK:
            free_pieces(task, 1)
            task.cost, task.stats = 0, PackStats(0, 0, 0, 0, 0)
            task.outcome = find_bounds(
                &worker.searcher, task.index, task.group.start, task.group.stop, &bounds
            )
            task.missed = worker.searcher.last_range
            if task.outcome == OK:
                task.outcome = task.work(worker, task, bounds)
        if task.outcome == NOT_CACHED:
            break
        worker.task += 1
    free(worker.searcher.bounds.data)
    free(worker.searcher.offsets.data)
    free(worker.packer.memory.data)
    return NULL


cdef void check_indexes_read(Task* task, const Task* stop) noexcept nogil:
    """See that none has been written to. Most are looked at once, however often they came."""
    cdef const File* checked[CHECKED_INDEXES]
    cdef File* file
    cdef size_t slot
    cdef int outcome
    memset(checked, 0, sizeof(checked))
    while task < stop:
        file = task.index.stored if task.index else NULL
        slot = <size_t>file % CHECKED_INDEXES
        # What seems damaged may have been replaced, which has another cure.
        if task.outcome == BAD_INDEX or task.outcome == OK and checked[slot] != file:
            outcome = look_at(file) if file and file.path else OK
            checked[slot], task.outcome = file, task.outcome if outcome == OK else outcome
        task += 1


cdef void search_in_threads(Worker whole, int num_threads, bint cached_first) noexcept nogil:
    cdef Worker workers[MAX_THREADS]
    cdef int i
    workers[0] = whole
    workers[0].searcher.stops_at_miss = num_threads > 1
    if cached_first:
        do_tasks(workers)
    cdef Task* first = workers[0].task
    cdef Py_ssize_t count = whole.stop - first
    num_threads = min(num_threads, count, <int>MAX_THREADS)
    for i in range(num_threads):
        workers[i] = whole
        workers[i].task = first + count * i // num_threads
        workers[i].stop = first + count * (i + 1) // num_threads
    run_in_threads(do_tasks, workers, sizeof(Worker), num_threads)
    check_indexes_read(whole.task, whole.stop)


cdef bint search_all(Worker whole, int num_threads) noexcept nogil:
    """Whether every task has succeeded."""
    cdef Task* task = whole.task
    while task < whole.stop and task.outcome == OK:
        task += 1
    if task < whole.stop:
        search_in_threads(whole, num_threads, True)
    while task < whole.stop and task.outcome == OK:
        task += 1
    return task == whole.stop


cdef int list_documents(Worker* worker, Task* task, Bounds bounds) noexcept nogil:
    """As pieces, with the document's number in its file as the column. Empty ones are left out."""
    cdef int64_t i, length
    task.pieces = <Placed*>malloc(bounds.count * sizeof(Placed))
    if not task.pieces:
        return NO_MEMORY
    for i in range(bounds.count - 1):
        length = bounds.values[i + 1] - bounds.values[i]
        task.pieces[task.num_pieces] = Placed(bounds.values[i], length, bounds.first + i)
        task.num_pieces += length > 0
    return OK


@cython.final
@cython.auto_pickle(False)
cdef class Indexes:
    """The document ends of some token files, each of which has a row in `table`.

    A row has the members of `Index` from `file` on. Where `file` is -1, the ends are in the next
    array of `memories`.
    """

    cdef Files files
    cdef list memories
    cdef Index* indexes
    cdef Py_ssize_t count

    def __cinit__(self, Files files not None, table, tuple memories not None):
        cdef Held rows = hold_table(table, 7), memory
        cdef Index* index
        cdef int64_t size
        self.files, self.memories = files, []
        self.indexes = <Index*>calloc(rows.view.shape[0], sizeof(Index))
        if not self.indexes:
            raise MemoryError()
        while self.count < rows.view.shape[0]:
            index = &self.indexes[self.count]
            memcpy(&index.file, <int64_t*>rows.view.buf + 7 * self.count, 7 * sizeof(int64_t))
            require(-1 <= index.file < files.count, "an index's file is out of range")
            if index.file < 0:
                require(len(self.memories) < len(memories), "an index has no memory")
                memory = hold_numbers(memories[len(self.memories)])
                self.memories.append(memory)
                index.memory, size = <const uint8_t*>memory.view.buf, memory.view.len
            else:
                index.stored = &files.files[index.file]
                size = index.stored.size_bytes
            require(is_sound_index(index, size), "an index is unsound")
            self.count += 1

    def __dealloc__(self):
        free(self.indexes)

    def around(self, places, offsets, lengths):
        """A search for the documents that some runs of tokens overlap.

        Run `i` starts at `offsets[i]` in the file that has row `places[i]` of the table.
        """
        cdef Held files = hold_numbers(places), starts = hold_numbers(offsets)
        cdef Held sizes = hold_numbers(lengths)
        cdef Py_ssize_t i, count = starts.view.shape[0]
        require(files.view.shape[0] == sizes.view.shape[0] == count, "the lengths differ")
        cdef Search search = new_search(self, self, count, 1, None)
        cdef int64_t start, size
        cdef Task* task
        for i in range(count):
            task = &search.tasks[i]
            task.file, task.work = (<int64_t*>files.view.buf)[i], list_documents
            start, size = (<int64_t*>starts.view.buf)[i], (<int64_t*>sizes.view.buf)[i]
            task.outcome = self.set_tokens(task, task.file, start, size)
            require(task.outcome == TO_DO, "there are no such tokens")
        return search

    cdef int set_tokens(
        self, Task* task, int64_t place, int64_t start, int64_t size
    ) noexcept nogil:
        """Those that the task is to look up."""
        if not 0 <= place < self.count:
            return BAD_PLACE
        task.index, task.group.start, task.group.stop = &self.indexes[place], start, start + size
        return TO_DO if 0 < size and 0 <= start <= task.index.num_tokens - size else BAD_PLACE


cdef bint is_sound_index(const Index* index, int64_t size) noexcept:
    return (
        0 <= index.first_byte <= size < 1LL << 52  # so that a double holds every count exactly
        and 0 <= index.count <= (size - index.first_byte) // 8
        and -1 <= index.offsets_byte <= size
        and 0 <= index.num_sequences <= (size - max(0, index.offsets_byte)) // 8
        and 0 <= index.num_tokens < 1LL << 58
        and 0 <= index.shift <= 3
    )


@cython.final
@cython.internal
@cython.auto_pickle(False)
cdef class Search:
    """Some tasks, and what they have found so far. It belongs to one thread."""

    cdef object maker  # keeps alive what the tasks point to
    cdef Indexes indexes
    cdef Held marks
    cdef Task* tasks
    cdef Py_ssize_t count
    cdef Worker worker

    def __dealloc__(self):
        free_pieces(self.tasks, self.count)
        free(self.tasks)

    def run(self, dict fetched not None, int num_threads, bint cached_first):
        """Returns a `Miss` of storage/ranges.py for each task that is still to do.

        With `cached_first`, threads start at the first part of an index that is not in the page
        cache. An index that is damaged has the cause "index", and its place as the detail.
        """
        require(num_threads > 0 and self.indexes is not None, "it needs a thread, and indexes")
        cdef Worker whole = self.worker
        whole.searcher.fetched = <PyObject*>fetched if fetched else NULL
        with nogil:
            search_in_threads(whole, num_threads, cached_first)
        cdef list misses = []
        cdef Task* task
        cdef Py_ssize_t i
        for i in range(self.count):
            task = &self.tasks[i]
            if task.outcome != OK:
                cause, detail = cause_of(task.outcome)
                if task.outcome == BAD_INDEX:
                    detail = task.index - self.indexes.indexes
                at = task.missed.file, task.missed.offset_bytes, task.missed.num_bytes
                misses.append((at, cause, detail))
        return misses

    def pieces(self):
        """Arrays of the task, file, offset, length and column of each piece."""
        cdef Py_ssize_t i, count = count_pieces(self.tasks, self.count)
        cdef tuple arrays = tuple([new_numbers(count) for i in range(5)])
        cdef int64_t* columns[5]
        for i in range(5):
            columns[i] = numbers_of(<array>arrays[i])
        list_pieces(self.tasks, self.count, columns)
        return arrays

    def costs(self):
        cdef array costs = new_numbers(self.count)
        cdef Py_ssize_t i
        for i in range(self.count):
            numbers_of(costs)[i] = self.tasks[i].cost
        return costs

    def stats(self):
        """The `PackStats` of each task's group, one after the other."""
        cdef array stats = new_numbers(self.count * (sizeof(PackStats) // sizeof(int64_t)))
        cdef Py_ssize_t i
        for i in range(self.count):
            (<PackStats*>numbers_of(stats))[i] = self.tasks[i].stats
        return stats


cdef Search new_search(maker, Indexes indexes, Py_ssize_t count, int64_t seq_len, marks):
    """The caller sets up each task."""
    cdef Search search = Search.__new__(Search)
    search.maker, search.indexes = maker, indexes
    search.marks = hold_output(marks, 1, count, marks_bytes(seq_len))
    search.tasks = <Task*>malloc((count + 1) * sizeof(Task))
    if not search.tasks:
        raise MemoryError()
    search.worker = new_tasks(search.tasks, count, seq_len, <uint8_t*>search.marks.view.buf)
    search.count = count
    return search


cdef Worker new_tasks(
    Task* tasks, Py_ssize_t count, int64_t seq_len, uint8_t* marks
) noexcept nogil:
    """Clears them, gives each its row of `marks`, and returns a worker for them all."""
    cdef Worker worker
    cdef Py_ssize_t i
    memset(tasks, 0, count * sizeof(Task))
    for i in range(count):
        tasks[i].marks = <uint8_t*>marks_of_row(marks, i, seq_len)
    memset(&worker, 0, sizeof(worker))
    worker.task, worker.stop, worker.packer.seq_len = tasks, tasks + count, seq_len
    return worker


@cython.auto_pickle(False)
cdef class RowFinder:
    """From draws to the pieces of their rows. Each built-in kind of row has a subclass."""

    cdef Indexes indexes  # or None
    cdef int64_t seq_len
    cdef bint needs_marks

    cdef int begin(self, Draw draw, Task* task) noexcept nogil:
        """Returns OK if it has found the row, or TO_DO if the task is to look it up."""
        return BAD_PLACE

    def search(self, sources, passes, numbers, marks):
        """A search for some rows, which fills `marks`. Without indexes it is finished already."""
        cdef Held held_sources = hold_numbers(sources), held_passes = hold_numbers(passes)
        cdef Held held_numbers = hold_numbers(numbers)
        cdef Py_ssize_t count = held_sources.view.shape[0]
        require(
            held_passes.view.shape[0] == held_numbers.view.shape[0] == count and self.seq_len > 0,
            "each row must have a source, a pass and a number",
        )
        cdef Search search = new_search(self, self.indexes, count, self.seq_len, marks)
        cdef const int64_t* draws[3]
        draws[0], draws[1] = <int64_t*>held_sources.view.buf, <int64_t*>held_passes.view.buf
        draws[2] = <int64_t*>held_numbers.view.buf
        cdef int outcome
        if count <= FEW_ROWS:
            outcome = self.begin_all(draws, search.tasks, count)
        else:
            with nogil:
                outcome = self.begin_all(draws, search.tasks, count)
        if outcome == NO_MEMORY:
            raise MemoryError()
        require(outcome == OK, "a row is out of range, or a table is unsound")
        return search

    cdef int begin_all(self, const int64_t** draws, Task* tasks, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(count):
            tasks[i].outcome = self.begin(Draw(draws[0][i], draws[1][i], draws[2][i], 0), &tasks[i])
            if tasks[i].outcome != OK and tasks[i].outcome != TO_DO:
                return tasks[i].outcome
        return OK

# Looking up many runs of tokens in their files' indexes, in threads. A search can be run again, and
# then does only the tasks that have missed a part of an index.

cdef struct Placed:
    int64_t offset
    int64_t length
    int64_t column

cdef struct Task:
    const Index* index
    int64_t file  # the token file, as plans number it
    Group group  # `start` and `stop` are the tokens to look up. The rest is for packing them.
    int64_t row  # of the group
    uint8_t* marks
    int outcome
    Range missed
    # What it has found:
    int64_t cost  # the sum of the squared lengths of the row's segments
    PackStats stats
    Placed* pieces
    int64_t num_pieces

cdef struct Worker:  # one thread's tasks
    int (*work)(Worker*, Task*, Bounds) noexcept nogil  # what is done with a task's documents
    bint ignore_boundary_targets
    Task* task  # the next
    Task* stop
    Searcher searcher
    Packer packer


cdef void* do_tasks(void* argument) noexcept nogil:
    cdef Worker* worker = <Worker*>argument
    cdef Task* task
    cdef Bounds bounds
    while worker.task < worker.stop:
        task = worker.task
        if task.outcome != OK:
            task.outcome = find_bounds(
                &worker.searcher, task.index, task.group.start, task.group.stop, &bounds
            )
            task.missed = worker.searcher.last_range
            if task.outcome == OK:
                task.outcome = worker.work(worker, task, bounds)
        if task.outcome == NOT_CACHED:
            break
        worker.task += 1
    free(worker.searcher.bounds.data)
    free(worker.searcher.offsets.data)
    free(worker.packer.memory.data)
    return NULL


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
            if worker.ignore_boundary_targets:
                set_bit(task.marks + plane_bytes(seq_len), end - 1)
    return OK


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
                size = files.files[index.file].size_bytes
            require(is_sound_index(index, size), "an index is unsound")
            self.count += 1

    def __dealloc__(self):
        free(self.indexes)

    def windows(self, places, offsets, int64_t seq_len, bint ignore_boundary_targets, marks):
        """A search for the costs of windows, and unless that is None for their `marks`.

        Window `i` starts at `offsets[i]` in the file that has row `places[i]` of the table.
        """
        require(0 < seq_len < INT32_MAX, "seq_len must be from 1 to 2**31 - 2")
        cdef Search search = self.search(places, offsets, None, seq_len, marks)
        search.worker.work = mark_window
        search.worker.ignore_boundary_targets = ignore_boundary_targets
        return search

    def around(self, places, offsets, lengths not None):
        """A search for the documents that some runs of tokens overlap."""
        cdef Search search = self.search(places, offsets, lengths, 1, None)
        search.worker.work = list_documents
        return search

    cdef Search search(self, places, offsets, lengths, int64_t seq_len, marks):
        cdef Held held_places = hold_numbers(places), starts = hold_numbers(offsets)
        cdef Held sizes = starts if lengths is None else hold_numbers(lengths)
        cdef Py_ssize_t i, count = starts.view.shape[0]
        require(held_places.view.shape[0] == sizes.view.shape[0] == count, "the lengths differ")
        cdef Search search = new_search(self, count, seq_len, marks)
        cdef int64_t start, size = seq_len + 1
        cdef Task* task
        for i in range(count):
            task = &search.tasks[i]
            task.file, start = (<int64_t*>held_places.view.buf)[i], (<int64_t*>starts.view.buf)[i]
            if lengths is not None:
                size = (<int64_t*>sizes.view.buf)[i]
            task.index = self.index_with(task.file, start, size)
            task.group.start, task.group.stop = start, start + size
        return search

    cdef const Index* index_with(self, int64_t place, int64_t start, int64_t size) except NULL:
        require(0 <= place < self.count, "a file is out of range")
        require(0 < size and 0 <= start <= self.indexes[place].num_tokens - size, "no such tokens")
        return &self.indexes[place]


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

    cdef Indexes indexes
    cdef Held marks
    cdef Task* tasks
    cdef Py_ssize_t count
    cdef Worker worker

    def __dealloc__(self):
        cdef Py_ssize_t i
        for i in range(self.count):
            free(self.tasks[i].pieces)
        free(self.tasks)

    def run(self, dict fetched not None, int num_threads, bint cached_first):
        """Returns a `Miss` of storage/ranges.py for each task that is still to do.

        With `cached_first`, threads start at the first part of an index that is not in the page
        cache. An index that is damaged has the cause "index", and its place as the detail.
        """
        require(num_threads > 0 and self.indexes is not None, "it needs a thread, and tasks")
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
        cdef Py_ssize_t row, i, count = 0
        for row in range(self.count):
            count += self.tasks[row].num_pieces
        cdef array rows = new_numbers(count), files = new_numbers(count)
        cdef array offsets = new_numbers(count), lengths = new_numbers(count)
        cdef array columns = new_numbers(count)
        count = 0
        for row in range(self.count):
            for i in range(self.tasks[row].num_pieces):
                numbers_of(rows)[count], numbers_of(files)[count] = row, self.tasks[row].file
                numbers_of(offsets)[count] = self.tasks[row].pieces[i].offset
                numbers_of(lengths)[count] = self.tasks[row].pieces[i].length
                numbers_of(columns)[count] = self.tasks[row].pieces[i].column
                count += 1
        return rows, files, offsets, lengths, columns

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


cdef Search new_search(Indexes indexes, Py_ssize_t count, int64_t seq_len, marks):
    """The caller sets the work, and each task's tokens."""
    cdef Search search = Search.__new__(Search)
    cdef Py_ssize_t i, row_bytes = marks_bytes(seq_len)
    search.indexes, search.marks = indexes, hold_output(marks, 1, count, row_bytes)
    search.tasks = <Task*>calloc(count + 1, sizeof(Task))
    if not search.tasks:
        raise MemoryError()
    search.count = count
    for i in range(count):
        search.tasks[i].outcome = SHORT_READ  # any but OK
        if marks is not None:
            search.tasks[i].marks = <uint8_t*>search.marks.view.buf + i * row_bytes
    search.worker.task, search.worker.stop = search.tasks, search.tasks + count
    search.worker.searcher.files, search.worker.packer.seq_len = indexes.files.files, seq_len
    return search

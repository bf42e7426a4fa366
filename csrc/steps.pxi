# The whole path of local rows in one call: from the numbers of some steps to their fields and their
# `cu_seqlens`. It only joins the other kernels, and never explains a failure. It stops before such
# a step, and Python takes that one through the same kernels, one by one.

cdef struct Scratch:  # of one call
    Buffer draws
    Buffer tasks
    Buffer marks
    Buffer pieces
    Buffer searched

cdef struct Wanted:  # of one step
    int64_t step
    const int64_t* rows
    Py_ssize_t count
    const Row* first_row  # the fields, or NULL
    uint8_t* tokens  # the compact rows, or NULL
    uint8_t* marks  # theirs, or NULL
    int num_threads
    PyObject* edits  # or NULL
    int64_t* touched  # for each edit, or NULL


cdef Wanted wanted_of(int64_t step, Held rows, Edits edits, int num_threads) noexcept:
    cdef Wanted wanted
    memset(&wanted, 0, sizeof(wanted))
    wanted.step, wanted.rows, wanted.count = step, <int64_t*>rows.view.buf, rows.view.shape[0]
    wanted.num_threads, wanted.edits = num_threads, <PyObject*>edits if edits else NULL
    return wanted


cdef void free_scratch(Scratch* scratch) noexcept nogil:
    free(scratch.draws.data)
    free(scratch.tasks.data)
    free(scratch.marks.data)
    free(scratch.pieces.data)
    free(scratch.searched.data)


cdef void copy_sources(const Draw* draws, Py_ssize_t count, Held to, Py_ssize_t row) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        (<int64_t*>to.view.buf)[row * count + i] = draws[i].source


cdef tuple counts_of_step(const int64_t* counts, Py_ssize_t width):
    cdef Py_ssize_t i
    return counts[0], [(i - 1, counts[i]) for i in range(1, width) if counts[i]]


cdef int64_t stored_bytes(const Job* job) noexcept nogil:
    cdef int64_t piece, total = 0
    cdef const File* file
    for piece in range(job.num_pieces):
        file = &job.files[job.file_of_piece[piece]]
        total += job.length_of_piece[piece] * file.item_bytes
        if file.mask:
            total += job.length_of_piece[piece] * file.mask.item_bytes
    return total


@cython.final
@cython.auto_pickle(False)
cdef class Steps:
    """Makes the steps of a schedule that have the `seq_len` of `reader`.

    A round is some steps that follow each other, with the same `rows` of each. `sources` has the
    shape [steps, rows], and gets what they draw.

    `rule` is an assembly without outputs.

    Attributes:
        needs_marks: Whether compact rows must have marks even without edits.
    """

    cdef Schedule schedule
    cdef Reader reader
    cdef Assembly rule
    cdef tuple finders  # by source. It is replaced, never changed, so a call keeps its own.
    cdef readonly bint needs_marks

    def __cinit__(self, Schedule schedule not None, Reader reader not None, Assembly rule not None):
        self.schedule, self.reader, self.rule, self.finders = schedule, reader, rule, ()
        self.check(rule, 0)
        require(not rule.has_fields(), "the rule must have no outputs")
        self.needs_marks = reader.files.has_masks

    def set_finder(self, tuple sources not None, RowFinder finder not None):
        """A step that draws a source without one is not made."""
        require(finder.seq_len == self.reader.seq_len, "the finder has another seq_len")
        require(0 <= min(sources) and max(sources) < INT32_MAX, "a source is out of range")
        cdef list finders = [*self.finders, *[None] * (max(sources) + 1 - len(self.finders))]
        for source in sources:
            finders[source] = finder
        self.finders, self.needs_marks = tuple(finders), self.needs_marks or finder.needs_marks

    def fill(self, int64_t step, rows, Edits edits, Assembly assembly not None):
        """Whether it has filled `assembly` with an array of `rows` of the step."""
        cdef Held held = hold_numbers(rows)
        cdef Wanted wanted = wanted_of(step, held, edits, 1)
        wanted.first_row = &assembly.first_row
        self.check(assembly, wanted.count)
        cdef tuple finders = self.finders
        cdef Scratch scratch
        cdef int64_t num_bytes
        memset(&scratch, 0, sizeof(scratch))
        with nogil:
            num_bytes = self.make(<PyObject*>finders, wanted, &scratch)
            free_scratch(&scratch)
        return num_bytes >= 0

    def read(
        self,
        int64_t first_step,
        rows,
        Edits edits,
        sources,
        int num_threads,
        tuple outputs,
        tokens,
        marks,
    ):
        """Read a round into a `StepOutputs` for each step, or else into compact rows.

        For each step up to the first that it cannot make, it returns the bytes that it has read,
        and pairs of a place among `edits` and the tokens that this edit has touched, if any.
        """
        cdef Held held = hold_numbers(rows)
        cdef Py_ssize_t step, done = 0, num_steps = len(sources), count = held.view.shape[0]
        cdef int64_t seq_len = self.reader.seq_len, row_bytes = (seq_len + 1) * self.reader.width
        cdef Held drawn = hold_output(sources, sizeof(int64_t), num_steps, count)
        cdef Held held_tokens = hold_output(tokens, 1, num_steps * count, row_bytes)
        cdef Held held_marks = hold_output(marks, 1, num_steps * count, marks_bytes(seq_len))
        cdef Wanted wanted = wanted_of(first_step, held, edits, num_threads)
        wanted.tokens, wanted.marks = <uint8_t*>held_tokens.view.buf, <uint8_t*>held_marks.view.buf
        require(num_threads > 0, "num_threads must be positive")
        require(<size_t>wanted.tokens % self.reader.width == 0, "the tokens must be aligned")
        if outputs is not None:
            self.check_all(outputs, num_steps, count)
        cdef Py_ssize_t width = 1 + (len(edits.edits) if edits else 0)
        cdef array counts = clone(NO_NUMBERS, num_steps * width, True)
        cdef tuple finders = self.finders
        cdef PyObject* own = NULL
        cdef Scratch scratch
        memset(&scratch, 0, sizeof(scratch))
        with nogil:
            while done < num_steps:
                if outputs is not None:
                    own = item_of(<PyObject*>outputs, done)
                    wanted.first_row = &(<StepOutputs>own).assembly.first_row
                wanted.touched = numbers_of(counts) + done * width + 1
                numbers_of(counts)[done * width] = self.make(<PyObject*>finders, wanted, &scratch)
                if numbers_of(counts)[done * width] < 0:
                    break
                if own:
                    (<StepOutputs>own).count_segments()
                copy_sources(<Draw*>scratch.draws.data, count, drawn, done)
                done, wanted.step = done + 1, wanted.step + 1
                if wanted.tokens:
                    wanted.tokens += count * row_bytes
                wanted.marks = <uint8_t*>marks_of_row(wanted.marks, count, seq_len)
            free_scratch(&scratch)
        return [counts_of_step(numbers_of(counts) + step * width, width) for step in range(done)]

    def assemble(self, int64_t first_step, rows, sources not None, tuple outputs not None, shares):
        """Fill a round's `outputs` from the compact rows of all its readers.

        Each of `shares` has a reader's indices into a step's `rows`, its tokens and its marks.
        """
        cdef Held held = hold_numbers(rows)
        cdef Py_ssize_t i, step, num_steps = len(outputs), count = held.view.shape[0]
        cdef Held drawn = hold_output(sources, sizeof(int64_t), num_steps, count)
        self.check_all(outputs, num_steps, count)
        cdef int64_t seq_len = self.reader.seq_len
        cdef tuple parts = tuple([Compact(*share, seq_len, num_steps) for share in shares])
        for part in parts:
            (<Compact>part).check_rows(count)
        cdef array room = new_numbers(count * (sizeof(Draw) // sizeof(int64_t)))
        cdef Draw* draws = <Draw*>numbers_of(room)
        cdef const int64_t* numbers = <const int64_t*>held.view.buf
        cdef PyObject* own
        with nogil:
            for step in range(num_steps):
                if not self.schedule.fill(first_step + step, numbers, count, draws):
                    with gil:
                        raise ValueError("the step is out of range, or the tables are unsound")
                copy_sources(draws, count, drawn, step)
                own = item_of(<PyObject*>outputs, step)
                for i in range(size_of(<PyObject*>parts)):
                    (<Compact>item_of(<PyObject*>parts, i)).assemble(
                        step, &(<StepOutputs>own).assembly.first_row
                    )
                (<StepOutputs>own).count_segments()

    cdef int check(self, Assembly assembly, Py_ssize_t count) except -1:
        return require(
            assembly.num_rows == count and assembly.first_row.seq_len == self.reader.seq_len,
            "the assembly must have these rows and this seq_len",
        )

    cdef int check_all(self, tuple outputs, Py_ssize_t num_steps, Py_ssize_t count) except -1:
        cdef StepOutputs own
        for own in outputs:
            require(own is not None, "an output is missing")
            self.check(own.assembly, count)
        return require(len(outputs) == num_steps, "each step must have its outputs")

    cdef int64_t make(self, PyObject* finders, Wanted wanted, Scratch* scratch) noexcept nogil:
        """Returns the bytes that it has read, or -1."""
        cdef Job job = self.reader.new_job()
        cdef Py_ssize_t count = wanted.count
        if not (
            reserve(&scratch.draws, count + 1, sizeof(Draw))
            and reserve(&scratch.tasks, count + 1, sizeof(Task))
            and self.schedule.fill(wanted.step, wanted.rows, count, <Draw*>scratch.draws.data)
        ):
            return -1
        job.first_row, job.tokens, job.marks = wanted.first_row, wanted.tokens, wanted.marks
        if (self.needs_marks or wanted.edits) and count and not job.marks:
            if job.tokens or not reserve(&scratch.marks, count, marks_bytes(job.seq_len)):
                return -1
            job.marks = <uint8_t*>scratch.marks.data
        cdef bint is_planned = (
            find_rows(finders, &job, wanted, scratch) and plan_job(&job, wanted.count, scratch)
        )
        free_pieces(<Task*>scratch.tasks.data, wanted.count)
        if not is_planned:
            return -1
        cdef Editing editing = Editing(
            wanted.edits, &self.rule.first_row, <Draw*>scratch.draws.data, NULL, 0, wanted.touched
        )
        cdef Share whole = whole_job(&job, 0, count)
        whole.outcome = TO_DO
        if wanted.edits:
            job.editing = &editing
        if not wanted.edits or (<Edits>wanted.edits).search(
            &editing, &job, &scratch.searched, wanted.num_threads
        ):
            whole.outcome = OK
            run_job(&whole, wanted.num_threads, True)
        free_pieces(editing.searched, editing.num_searched)
        return stored_bytes(&job) if whole.outcome == OK else -1


cdef bint find_rows(
    PyObject* finders, const Job* job, Wanted wanted, Scratch* scratch
) noexcept nogil:
    cdef const Draw* draws = <const Draw*>scratch.draws.data
    cdef Task* tasks = <Task*>scratch.tasks.data
    cdef Worker whole = new_tasks(tasks, wanted.count, job.seq_len, job.marks)
    cdef PyObject* finder
    cdef Py_ssize_t i
    for i in range(wanted.count):
        if draws[i].source == -1 and job.marks:
            lay_out_row(NULL, 0, job.seq_len, 1, tasks[i].marks)
            continue
        if not 0 <= draws[i].source < size_of(finders):
            return False
        finder = item_of(finders, draws[i].source)
        if finder == <PyObject*>None:
            return False
        tasks[i].outcome = (<RowFinder>finder).begin(draws[i], &tasks[i])
        if tasks[i].outcome != OK and tasks[i].outcome != TO_DO:
            return False
    return search_all(whole, wanted.num_threads)


cdef bint plan_job(Job* job, Py_ssize_t num_rows, Scratch* scratch) noexcept nogil:
    """Give it the pieces that the tasks have found."""
    cdef const Task* tasks = <const Task*>scratch.tasks.data
    cdef int64_t* columns[5]
    cdef int i
    job.num_pieces = count_pieces(tasks, num_rows)
    if not reserve(&scratch.pieces, 5 * job.num_pieces + 1, sizeof(int64_t)):
        return False
    for i in range(5):
        columns[i] = <int64_t*>scratch.pieces.data + i * job.num_pieces
    list_pieces(tasks, num_rows, columns)
    job.row_of_piece, job.file_of_piece, job.offset_of_piece = columns[0], columns[1], columns[2]
    job.length_of_piece, job.column_of_piece = columns[3], columns[4]
    return True


def count_sources(sources, tuple names not None):
    """How often each source comes in an array, by its name. Padding is left out."""
    cdef Held held = hold_numbers(sources)
    cdef array counts = clone(NO_NUMBERS, len(names), True)
    cdef int64_t source
    for source in (<const int64_t*>held.view.buf)[:held.view.shape[0]]:
        require(-1 <= source < len(names), "a source is out of range")
        if source >= 0:
            numbers_of(counts)[source] += 1
    return {
        names[source]: numbers_of(counts)[source]
        for source in range(len(names))
        if numbers_of(counts)[source]
    }

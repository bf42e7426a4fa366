# The built-in transforms within a native step: each row is edited as soon as it is read.

cdef extern from * nogil:
    void add_atomically "__sync_fetch_and_add" (int64_t* total, int64_t amount)

cdef struct Editing:  # of one step
    PyObject* edits  # the `Edits`
    const Row* rule  # which decides the segments
    const Draw* draws
    Task* searched
    Py_ssize_t num_searched
    int64_t* touched  # for each edit, or NULL


@cython.final
@cython.auto_pickle(False)
cdef class Edits:
    """Those of source `s` are `edits[firsts[s]:firsts[s + 1]]`, in the order in which they run."""

    cdef tuple edits
    cdef array firsts
    cdef array exclusions  # for each source, the place of one among the edits, or -1
    cdef int64_t num_sources

    def __cinit__(self, tuple edits not None, firsts):
        self.edits, self.firsts = edits, copy_of_numbers(firsts)
        self.num_sources = as_bounds(hold_numbers(self.firsts)).count - 1
        require(self.firsts[self.num_sources] == len(edits), "each edit must have a source")
        require(all([isinstance(edit, Edit) for edit in edits]), "an edit is of no known kind")
        self.exclusions = array("q", [-1] * self.num_sources)
        for source in range(self.num_sources):
            for place in range(self.firsts[source], self.firsts[source + 1]):
                if isinstance(edits[place], Exclusion):
                    self.exclusions[source] = place

    cdef bint search(
        self, Editing* editing, const Job* job, Buffer* room, int num_threads
    ) noexcept nogil:
        """Find the documents of the pieces that may be excluded. False if that fails."""
        cdef Py_ssize_t i, count = 0
        cdef int64_t source
        if not reserve(room, job.num_pieces + 1, sizeof(Task)):
            return False
        cdef Task* tasks = <Task*>room.data
        cdef Worker whole = new_tasks(tasks, job.num_pieces, 1, NULL)
        for i in range(job.num_pieces):
            source = editing.draws[job.row_of_piece[i]].source
            if source >= self.num_sources or numbers_of(self.exclusions)[source] < 0:
                continue
            (<Exclusion>item_of(<PyObject*>self.edits, numbers_of(self.exclusions)[source])).begin(
                &tasks[count],
                job.row_of_piece[i],
                job.file_of_piece[i],
                Placed(job.offset_of_piece[i], job.length_of_piece[i], job.column_of_piece[i]),
            )
            if tasks[count].outcome != TO_DO:
                return False
            count += 1
        editing.searched, editing.num_searched, whole.stop = tasks, count, tasks + count
        return search_all(whole, num_threads)

    cdef uint32_t run(
        self, const Editing* editing, const Share* share, uint8_t* tokens, uint8_t* marks
    ) noexcept nogil:
        """On the row that `share` has just read. Returns the largest id that it had before."""
        cdef Draw draw = editing.draws[share.row]
        cdef const int64_t* firsts = numbers_of(self.firsts)
        cdef Row rule = editing.rule[0]
        cdef uint8_t* scratch = <uint8_t*>share.items
        cdef int64_t place, touched, seq_len = rule.seq_len
        # An assembly without fields decides the segments, which the edits then cannot move.
        rule.segment_ends = scratch
        cdef uint32_t largest = assemble_row(rule, 0, tokens, share.job.width, marks)
        memcpy(marks, scratch, marks_bytes(seq_len))
        if not 0 <= draw.source < self.num_sources:
            return largest
        cdef Edited row = Edited(tokens, share.job.width, seq_len, marks, marks)
        row.no_target += plane_bytes(seq_len)
        cdef RowFacts facts = facts_of(
            share.row, draw, editing.searched, editing.num_searched, scratch
        )
        for place in range(firsts[draw.source], firsts[draw.source + 1]):
            touched = (<Edit>item_of(<PyObject*>self.edits, place)).apply(row, facts)
            if editing.touched:
                add_atomically(&editing.touched[place], touched)
        return largest


cdef uint32_t edit_row(const Share* share, uint8_t* tokens, uint8_t* marks) noexcept nogil:
    cdef const Editing* editing = <const Editing*>share.job.editing
    return (<Edits>editing.edits).run(editing, share, tokens, marks)

# From the rows of a step to their draws: a source, a pass over it, and a row of that source.
# docs/order.md specifies it.

from cpython.long cimport PyLong_AsLongLongAndOverflow


cdef struct Leaf:  # a source that an interval draws from
    int64_t source
    uint64_t key
    int64_t num_rows  # in a pass
    int64_t all_rows  # more than that, if it uses only a fraction of them
    int64_t unit_rows  # rows that stay together when a pass is shuffled
    int64_t carried  # turns the tree's count into the rows gone through, earlier passes included

cdef struct Interval:  # steps with one batch size and one mixture
    int64_t start_step
    int64_t first_sample
    int64_t batch_size
    const Node* nodes
    int64_t root
    const Leaf* leaves
    int64_t num_leaves

cdef struct Draw:  # for a row of padding, the first three are -1
    int64_t source
    int64_t pass_index
    int64_t number  # among the source's rows
    int64_t is_late  # it is drawn in the second half of its pass


cdef inline bint is_int_up_to(number, int64_t most) except -1:
    cdef int overflow  # for which the conversion gives -1
    return type(number) is int and 0 <= PyLong_AsLongLongAndOverflow(number, &overflow) <= most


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
        first, end, stride = rows.start, rows.stop, rows.step
        if not (stride is None or type(stride) is int and stride == 1):
            return None
        if not (is_int_up_to(first, batch_size) and is_int_up_to(end, batch_size)):
            return None
        start, stop = first, end
    cdef array numbers = new_numbers(max(0, stop - start))
    for i in range(start, stop):
        numbers_of(numbers)[i - start] = i
    return numbers


@cython.final
@cython.auto_pickle(False)
cdef class Schedule:
    """The tables of one stream, checked once so that each call can use them directly.

    Each of `intervals` is (start_step, first_sample, batch_size, tree, leaves), by rising step.
    `leaves` has a `Leaf` in each row.
    """

    cdef list tables  # keeps alive the arrays that the pointers below point into
    cdef Interval* intervals
    cdef Py_ssize_t num_intervals
    cdef int64_t num_steps, num_samples
    cdef uint64_t rows_key, fraction_key

    def __cinit__(
        self,
        uint64_t rows_key,
        tuple intervals not None,
        int64_t num_steps,
        int64_t num_samples,
        uint64_t fraction_key=0,
    ):
        cdef Held nodes, leaves
        cdef Interval* interval
        require(len(intervals) > 0, "there must be an interval")
        self.tables, self.rows_key, self.fraction_key = [], rows_key, fraction_key
        self.num_steps, self.num_samples = num_steps, num_samples
        self.intervals = <Interval*>calloc(len(intervals), sizeof(Interval))
        if not self.intervals:
            raise MemoryError()
        for entry in intervals:
            interval = &self.intervals[self.num_intervals]
            interval.start_step, interval.first_sample, interval.batch_size, tree, table = entry
            nodes, leaves = hold_table(tree, 4), hold_table(table, 6)
            require(interval.batch_size > 0, "a step must have a row")
            self.tables += [nodes, leaves]
            interval.nodes, interval.root = <const Node*>nodes.view.buf, nodes.view.shape[0] - 1
            interval.leaves = <const Leaf*>leaves.view.buf
            interval.num_leaves = leaves.view.shape[0]
            self.num_intervals += 1

    def __dealloc__(self):
        free(self.intervals)

    def row_numbers(self, step, rows):
        """`rows` of the step as an array.

        This is the quick path: `step` must be an int, and `rows` None, a list, or a slice or range
        with step 1, all within range. For anything else it returns None, and the caller converts
        the arguments or explains the error.
        """
        if not (self.num_steps > 0 and is_int_up_to(step, self.num_steps - 1)):
            return None
        return plain_rows(rows, self.interval_at(step).batch_size)

    def draws(self, int64_t step, rows):
        """For each of an array of rows: its source, its pass, and its number in the source.

        In a step that has sample `num_samples`, the rows from there on get -1 in all three.
        """
        cdef array sources = copy_of_numbers(rows)
        cdef Py_ssize_t i, count = len(sources)
        cdef array passes = new_numbers(count), numbers = new_numbers(count)
        cdef array room = new_numbers(count * (sizeof(Draw) // sizeof(int64_t)))
        cdef Draw* draws = <Draw*>numbers_of(room)
        cdef bint has_succeeded
        if count <= FEW_ROWS:
            has_succeeded = self.fill(step, numbers_of(sources), count, draws)
        else:
            with nogil:
                has_succeeded = self.fill(step, numbers_of(sources), count, draws)
        require(has_succeeded, "the step is out of range, or the tables are unsound")
        for i in range(count):
            numbers_of(sources)[i], numbers_of(passes)[i] = draws[i].source, draws[i].pass_index
            numbers_of(numbers)[i] = draws[i].number
        return sources, passes, numbers

    cdef const Interval* interval_at(self, int64_t step) noexcept nogil:
        cdef Py_ssize_t half, index = 0, count = self.num_intervals
        while count > 1:
            half = count // 2
            index += half if self.intervals[index + half].start_step <= step else 0
            count -= half
        return &self.intervals[index]

    cdef bint fill(
        self, int64_t step, const int64_t* rows, Py_ssize_t count, Draw* draws
    ) noexcept nogil:
        """Returns whether the step exists, and the tables are sound."""
        cdef const Interval* interval = self.interval_at(step)
        cdef int64_t size = interval.batch_size
        cdef int64_t first_sample = interval.first_sample + (step - interval.start_step) * size
        if not 0 <= step < self.num_steps or first_sample < 0:
            return False
        if first_sample < self.num_samples:
            size = min(size, self.num_samples - first_sample)
        cdef int64_t places[LANES]
        cdef int i, lanes
        cdef Feistel deal
        set_up_feistel(&deal, size, extend_key(self.rows_key, first_sample))
        while count:
            lanes = min(count, <Py_ssize_t>LANES)
            for i in range(lanes):
                places[i] = rows[i] if 0 <= rows[i] < size else 0
            permute_lanes(&deal, lanes, places)
            for i in range(lanes):
                if not 0 <= rows[i] < size:
                    draws[i] = Draw(-1, -1, -1, False)
                elif not self.draw_sample(interval, first_sample + places[i], &draws[i]):
                    return False
            rows, draws, count = rows + lanes, draws + lanes, count - lanes
        return True

    cdef inline bint draw_sample(
        self, const Interval* interval, int64_t sample, Draw* found
    ) noexcept nogil:
        cdef int64_t index, draw, within = 0
        cdef Feistel shuffle
        index = source_of(interval.nodes, interval.root, interval.num_leaves, sample, &draw)
        if index < 0:
            return False
        cdef Leaf leaf = interval.leaves[index]
        draw = <uint64_t>draw + <uint64_t>leaf.carried
        if not 0 < leaf.unit_rows <= leaf.num_rows <= leaf.all_rows or draw < 0:
            return False
        found.source, found.pass_index = leaf.source, draw // leaf.num_rows
        draw %= leaf.num_rows
        if leaf.unit_rows > 1:
            draw, within = draw // leaf.unit_rows, draw % leaf.unit_rows
            leaf.num_rows //= leaf.unit_rows
            leaf.all_rows //= leaf.unit_rows
            if draw >= leaf.num_rows:
                return False
        found.is_late = draw >= leaf.num_rows - draw
        set_up_feistel(&shuffle, leaf.num_rows, extend_key(leaf.key, found.pass_index))
        draw = permuted(&shuffle, draw)
        if leaf.num_rows < leaf.all_rows:
            set_up_feistel(&shuffle, leaf.all_rows, self.fraction_key)
            draw = permuted(&shuffle, draw)
        found.number = draw * leaf.unit_rows + within
        return True

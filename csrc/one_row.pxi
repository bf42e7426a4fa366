# One row of a group, at a fraction of the cost of packing it all.
#
# Which row a piece goes to depends only on the lengths before it. So this places lengths, not
# pieces: nothing is sorted, and a row takes all equal pieces that fit in one go. It stops once the
# wanted row is full. Only then are that row's few pieces picked out of the group's.

cdef struct Run:  # pieces of one length that go to the wanted row together
    int32_t length
    int32_t skipped  # the pieces of that length, in the file's order, that come before them
    int32_t count
    int32_t place  # of the first among the row's pieces


cdef int64_t count_lengths(Packer* packer, Bounds bounds, const Group* group) noexcept nogil:
    """Of the pieces that `cut_documents` would list. Returns their tokens."""
    cdef int32_t* counts = packer.counts
    cdef int64_t i, length, num_full, seq_len = packer.seq_len, last = bounds.count - 2
    cdef int64_t tokens = 0, count = last + 1
    for i in range(last + 1):
        length = bounds.values[i + 1] - bounds.values[i]
        if length > seq_len or i == last:  # any other is one piece of this group, or empty
            length = last_cut(bounds, i, group, seq_len) - first_cut(bounds, i, group, seq_len)
            num_full, length = max(0, length) // seq_len, max(0, length) % seq_len
            counts[seq_len] += num_full
            count, tokens = count + num_full, tokens + num_full * seq_len
        counts[length] += 1
        tokens += length
    packer.num_pieces, counts[0] = count - counts[0], 0
    return tokens


cdef int64_t place_lengths(
    const Packer* shared, const Group* group, int32_t wanted, Run* runs
) noexcept nogil:
    """Returns the number of runs, or -1 if a cut or an empty row bears on the wanted row."""
    cdef Packer packer = shared[0]  # a copy, which the compiler can keep in registers
    cdef int32_t most_rows = group.num_rows or INT32_MAX, multiple = group.multiple, num_rows = 0
    cdef int32_t row, size, taken, length = packer.seq_len + 1, left = 0, place = 0
    cdef int64_t gap, num_runs = 0, to_come = packer.num_pieces
    # A row that stays empty takes one of the last pieces. The wanted row is safe from that if,
    # after its last piece, one comes for each row that is still empty.
    cdef bint is_safe = False
    while to_come:
        if not left:
            length -= 1
            while not packer.counts[length]:
                length -= 1
            left = packer.counts[length]
        size, taken = rounded_up(length, multiple), 1
        gap = smallest_gap(&packer, size)
        if gap >= 0:
            row = pop_row(&packer, gap)
        elif num_rows < most_rows:
            gap, row = packer.seq_len, num_rows
            num_rows += 1
        else:
            while gap < 0:
                gap = largest_gap(&packer, size)
                if pop_row(&packer, gap) == wanted:
                    return -1
                size -= gap
                gap = smallest_gap(&packer, size)
            row = pop_row(&packer, gap)
            if row == wanted:
                return -1
            push_row(&packer, gap - size, row)
            left, to_come = left - 1, to_come - 1
            continue
        if left > 1 and gap >= 2 * size:
            taken = min(left, <int32_t>gap // size)
        gap -= taken * size
        push_row(&packer, gap, row)
        left, to_come = left - taken, to_come - taken
        if row == wanted:
            runs[num_runs] = Run(length, packer.counts[length] - left - taken, taken, place)
            num_runs, place = num_runs + 1, place + taken
            is_safe = to_come >= group.num_rows - num_rows
            if gap == 0 and is_safe:
                break
    return num_runs if is_safe or num_runs and num_rows == most_rows else -1


cdef inline bint pick(
    const Packer* packer, Run* runs, int64_t start, int64_t length
) noexcept nogil:
    """Keep this piece if it is one of a run."""
    if packer.counts[length] >= 0:
        return False
    cdef Run* run = &runs[~packer.counts[length]]
    run.skipped -= 1
    if not -run.count <= run.skipped < 0:
        return False
    packer.pieces[run.place - 1 - run.skipped] = Piece(start, <int32_t>length, 0)
    return True


cdef int64_t pick_pieces(
    const Packer* shared, Bounds bounds, const Group* group, Run* runs, int64_t num_runs
) noexcept nogil:
    """Returns how many. A row has at most one run of a length, so `counts` can point to it."""
    cdef Packer packer = shared[0]
    cdef int64_t i, start, end, seq_len = packer.seq_len, last = bounds.count - 2
    cdef int64_t found = 0, total = runs[num_runs - 1].place + runs[num_runs - 1].count
    for i in range(num_runs):
        packer.counts[runs[i].length] = ~i
    for i in range(last + 1):
        start, end = bounds.values[i], bounds.values[i + 1]
        if end - start > seq_len or i == last:
            start, end = first_cut(bounds, i, group, seq_len), last_cut(bounds, i, group, seq_len)
            while start < end:
                found += pick(&packer, runs, start, min(seq_len, end - start))
                start += seq_len
        elif pick(&packer, runs, start, end - start):
            found += 1
            if found == total:
                break
    return total


cdef int pack_one_row(
    Packer* packer, Bounds bounds, const Group* group, int32_t row, int64_t* count
) noexcept nogil:
    """Leaves the row's pieces at the start of `packer.pieces`."""
    cdef PackStats stats = PackStats(0, 0, 0, 0, 0)
    cdef int64_t i, num_runs, most_pieces = most_pieces_of(packer, bounds, group)
    cdef int outcome
    if not lay_out(packer, most_pieces, 0):
        return NO_MEMORY
    if not fits_rows(packer, group, count_lengths(packer, bounds, group)):
        return BAD_INDEX
    cdef Run* runs = <Run*>malloc((min(most_pieces, packer.seq_len) + 1) * sizeof(Run))
    if not runs:
        return NO_MEMORY
    num_runs = place_lengths(packer, group, row, runs)
    count[0] = pick_pieces(packer, bounds, group, runs, num_runs) if num_runs > 0 else 0
    free(runs)
    if num_runs > 0:
        return OK
    outcome = pack(packer, bounds, group, &stats)
    for i in range(packer.num_pieces if outcome == OK else 0):
        if packer.pieces[i].row == row:
            packer.pieces[count[0]] = packer.pieces[i]
            count[0] += 1
    return outcome

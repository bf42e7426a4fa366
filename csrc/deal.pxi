# Deals the rows of a step to ranks. order/balance.py says what for.

cdef enum:
    MOST_SWAPS = 32


cdef struct Deal:
    const int64_t* costs  # falling
    int64_t* rows  # [num_ranks, each], indices into `costs`, rising for each rank
    int64_t* loads
    int64_t num_ranks
    int64_t each


cdef inline bint has_less(const Deal* deal, int64_t rank, int64_t other) noexcept nogil:
    return deal.loads[rank] < deal.loads[other] + (rank < other)


cdef void deal_to_least_loaded(Deal* deal, int64_t* heap, int64_t* counts) noexcept nogil:
    """`heap` has the ranks that have room."""
    cdef int64_t row, rank, place, child, size = deal.num_ranks
    for rank in range(size):
        heap[rank], counts[rank], deal.loads[rank] = rank, 0, 0
    for row in range(deal.num_ranks * deal.each):
        rank, place = heap[0], 0
        deal.rows[rank * deal.each + counts[rank]] = row
        deal.loads[rank] += deal.costs[row]
        counts[rank] += 1
        if counts[rank] == deal.each:
            size -= 1
            rank = heap[size]
        while 2 * place + 1 < size:
            child = 2 * place + 1
            child += child + 1 < size and has_less(deal, heap[child + 1], heap[child])
            if has_less(deal, rank, heap[child]):
                break
            heap[place], place = heap[child], child
        heap[place] = rank


cdef bint relieve_slowest(Deal* deal) noexcept nogil:
    """Swap a row of the slowest rank for a cheaper one, if that leaves both ranks quicker."""
    cdef int64_t rank, lead, i, partner, moved, slowest = 0, best = 0, each = deal.each
    cdef int64_t best_rank = 0, best_place = 0, best_partner = 0, held
    for rank in range(deal.num_ranks):
        if deal.loads[rank] > deal.loads[slowest]:
            slowest = rank
    cdef int64_t* own = deal.rows + slowest * each
    for rank in range(deal.num_ranks):
        lead, partner = deal.loads[slowest] - deal.loads[rank], 0
        for i in range(each if lead // 2 > best else 0):
            # The best partner costs half of the lead more.
            held = deal.costs[deal.rows[rank * each + i]]
            while partner + 1 < each and deal.costs[own[partner + 1]] >= held + lead // 2:
                partner += 1
            moved = deal.costs[own[partner]] - held
            if min(moved, lead - moved) > best:
                best, best_rank, best_place = min(moved, lead - moved), rank, i
                best_partner = partner
    if not best:
        return False
    cdef int64_t* other = deal.rows + best_rank * each
    cdef int64_t given = own[best_partner], taken = other[best_place]
    deal.loads[slowest] -= deal.costs[given] - deal.costs[taken]
    deal.loads[best_rank] += deal.costs[given] - deal.costs[taken]
    replace_in_order(own, each, best_partner, taken)
    replace_in_order(other, each, best_place, given)
    return True


cdef void replace_in_order(int64_t* rows, int64_t count, int64_t place, int64_t row) noexcept nogil:
    while place > 0 and rows[place - 1] > row:
        rows[place], place = rows[place - 1], place - 1
    while place + 1 < count and rows[place + 1] < row:
        rows[place], place = rows[place + 1], place + 1
    rows[place] = row


def deal(costs, int64_t num_ranks):
    """For `costs` that fall: the indices that each rank gets, rank after rank."""
    cdef Held held = hold_numbers(costs)
    cdef const int64_t* values = <const int64_t*>held.view.buf
    cdef int64_t i, count = held.view.shape[0]
    require(0 < num_ranks <= count and count % num_ranks == 0, "the ranks must divide the rows")
    for i in range(count):
        require(0 <= values[i] <= (1LL << 61) // count, "a cost is out of range")
    cdef array rows = new_numbers(count), room = new_numbers(3 * num_ranks)
    cdef int64_t each = count // num_ranks
    cdef Deal dealt = Deal(values, numbers_of(rows), numbers_of(room), num_ranks, each)
    with nogil:
        deal_to_least_loaded(&dealt, dealt.loads + num_ranks, dealt.loads + 2 * num_ranks)
        for i in range(MOST_SWAPS):
            if not relieve_slowest(&dealt):
                break
    return rows

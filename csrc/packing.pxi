# The packer: it takes the bounds of a group's documents, and places their pieces in rows by best
# fit. It does no I/O. docs/order.md specifies it.

cdef struct Group:
    int64_t start  # it has the pieces whose last token is from `start` to `stop - 1`
    int64_t stop
    int64_t num_rows  # that it must have, or 0 for as many as it takes to cut nothing
    int64_t kept  # the most tokens that are kept of a document which is longer than a row
    int64_t multiple  # a piece takes a multiple of this many columns

cdef struct Piece:
    int64_t offset
    int32_t length
    int32_t row

cdef struct PackStats:  # of a group. A document counts in the group of its last token.
    int64_t rows
    int64_t tokens
    int64_t documents
    int64_t overlong  # documents that are longer than a row
    int64_t cut  # other documents that are not in one piece

cdef struct Packer:  # belongs to one thread
    int32_t seq_len
    # The rows that have a piece, in one stack for each size of gap. A stack is empty unless its
    # size has a bit in `sizes`, and `words` has a bit for each word of `sizes` that is not 0.
    int32_t* top
    uint64_t* sizes
    uint64_t* words
    int32_t* below  # for each row, the next in its stack, or -1
    int32_t* counts  # for each length, of the pieces that have it
    Piece* pieces  # in the order of placing, and then the parts that were cut off them
    Piece* unsorted
    int64_t num_pieces
    Buffer memory


cdef inline int64_t rounded_up(int32_t length, int32_t multiple) noexcept nogil:
    return length if multiple == 1 else (length + multiple - 1) // multiple * multiple


cdef bint lay_out(Packer* packer, int64_t most_pieces, int64_t most_unsorted) noexcept nogil:
    """Divide the packer's memory among its arrays. There are never more rows than pieces."""
    cdef int64_t num_sizes = packer.seq_len // 64 + 1, num_words = num_sizes // 64 + 2
    cdef int64_t num_bytes = 8 * (num_sizes + num_words) + 4 * (packer.seq_len + 1)
    cdef int64_t piece_bytes = (most_pieces + most_unsorted) * sizeof(Piece)
    cdef int64_t stack_bytes = 4 * (packer.seq_len + 1 + most_pieces)
    if not reserve(&packer.memory, piece_bytes + num_bytes + stack_bytes, 1):
        return False
    packer.pieces = <Piece*>packer.memory.data
    packer.unsorted = packer.pieces + most_pieces
    packer.sizes = <uint64_t*>(packer.unsorted + most_unsorted)
    packer.words = packer.sizes + num_sizes
    packer.counts = <int32_t*>(packer.words + num_words)
    packer.top = packer.counts + packer.seq_len + 1
    packer.below = packer.top + packer.seq_len + 1
    memset(packer.sizes, 0, num_bytes)
    return True


cdef inline int64_t first_cut(
    Bounds bounds, int64_t i, const Group* group, int64_t seq_len
) noexcept nogil:
    """Where the group's first piece of document `i` starts."""
    cdef int64_t start = bounds.values[i]
    return start + (group.start - start) // seq_len * seq_len if start < group.start else start


cdef inline int64_t last_cut(
    Bounds bounds, int64_t i, const Group* group, int64_t seq_len
) noexcept nogil:
    """Where the group's last piece of document `i` ends. It has none unless that is further on."""
    cdef int64_t start = bounds.values[i], end = bounds.values[i + 1]
    if end - start > seq_len:
        end = start + min(end - start, group.kept)
    return end if end <= group.stop else start + (group.stop - start) // seq_len * seq_len


cdef void cut_documents(
    Packer* packer, Bounds bounds, const Group* group, PackStats* stats
) noexcept nogil:
    """`groups` of docs/order.md, for one group. It also counts the pieces of each length."""
    cdef int64_t i, start, end, length, count = 0, seq_len = packer.seq_len
    for i in range(bounds.count - 1):
        start, end = bounds.values[i], bounds.values[i + 1]
        stats.documents += start < end <= group.stop
        stats.overlong += end - start > seq_len and end <= group.stop
        start, end = first_cut(bounds, i, group, seq_len), last_cut(bounds, i, group, seq_len)
        while start < end:
            length = min(seq_len, end - start)
            packer.unsorted[count] = Piece(start, <int32_t>length, 0)
            packer.counts[length] += 1
            count, start = count + 1, start + length
            stats.tokens += length
    packer.num_pieces = count


cdef void sort_longest_first(Packer* packer) noexcept nogil:
    """A counting sort, so equal lengths stay in the order of the file."""
    cdef int32_t* places = packer.counts
    cdef const Piece* pieces = packer.unsorted
    cdef int32_t length, count, total = 0
    cdef int64_t i
    for length in range(packer.seq_len, 0, -1):
        count, places[length] = places[length], total
        total += count
    for i in range(packer.num_pieces):
        length = pieces[i].length
        packer.pieces[places[length]] = pieces[i]
        places[length] += 1


cdef inline int64_t smallest_gap(const Packer* packer, uint64_t at_least) noexcept nogil:
    """-1 if no row that has a piece has such a gap."""
    cdef uint64_t bits = packer.sizes[at_least >> 6] >> (at_least & 63)
    if bits:
        return at_least + lowest_bit(bits)
    cdef uint64_t word = (at_least >> 6) + 1
    bits = packer.words[word >> 6] >> (word & 63)
    while not bits:
        word = (word | 63) + 1
        if word > <uint64_t>packer.seq_len >> 6:
            return -1
        bits = packer.words[word >> 6]
    word += lowest_bit(bits)
    return (word << 6) + lowest_bit(packer.sizes[word])


cdef inline int64_t largest_gap(const Packer* packer, int64_t below) noexcept nogil:
    cdef int64_t gap = below - 1
    while gap > 0 and not packer.sizes[gap >> 6] >> (gap & 63) & 1:
        gap = gap - 1 if packer.sizes[gap >> 6] else (gap & ~63) - 1
    return gap


cdef inline int32_t pop_row(const Packer* packer, uint64_t gap) noexcept nogil:
    cdef int32_t row = packer.top[gap], next_row = packer.below[row]
    packer.top[gap] = next_row
    cdef uint64_t bits = packer.sizes[gap >> 6] ^ (<uint64_t>(next_row < 0) << (gap & 63))
    packer.sizes[gap >> 6] = bits
    packer.words[gap >> 12] ^= <uint64_t>(bits == 0) << (gap >> 6 & 63)
    return row


cdef inline void push_row(const Packer* packer, uint64_t gap, int32_t row) noexcept nogil:
    cdef uint64_t bits = packer.sizes[gap >> 6]
    # The stack's old top, or -1 if it was empty.
    packer.below[row] = packer.top[gap] | (<int32_t>(bits >> (gap & 63) & 1) - 1)
    packer.top[gap] = row
    packer.sizes[gap >> 6] = bits | 1ULL << (gap & 63)
    packer.words[gap >> 12] |= 1ULL << (gap >> 6 & 63)


cdef bint is_bound(Bounds bounds, int64_t token) noexcept nogil:
    cdef int64_t i = count_below(bounds.values, bounds.count, token)
    return i < bounds.count and bounds.values[i] == token


cdef bint is_document(Bounds bounds, Piece piece) noexcept nogil:
    return is_bound(bounds, piece.offset) and is_bound(bounds, piece.offset + piece.length)


cdef inline int64_t length_to_read(Bounds bounds, Piece piece, int64_t seq_len) noexcept nogil:
    """A piece that fills its row has one more target, if its document goes on."""
    return piece.length + (piece.length == seq_len and not is_bound(bounds, piece.offset + seq_len))


cdef int32_t place_pieces(
    Packer* shared, Bounds bounds, const Group* group, PackStats* stats
) noexcept nogil:
    """`pack` of docs/order.md. Returns how many rows have a piece."""
    cdef Packer packer = shared[0]  # a copy, which the compiler can keep in registers
    cdef int64_t most_rows = group.num_rows or INT32_MAX
    cdef int64_t i, gap, size, num_placed = packer.num_pieces
    cdef int32_t multiple = group.multiple, num_rows = 0
    cdef Piece piece
    for i in range(packer.num_pieces):
        piece = packer.pieces[i]
        size = rounded_up(piece.length, multiple)
        gap = smallest_gap(&packer, size)
        if gap < 0 and num_rows < most_rows:
            gap, piece.row = packer.seq_len, num_rows
            num_rows += 1
        else:
            while gap < 0:  # a group's rows have room for all its tokens, so there is a gap
                stats.cut += is_document(bounds, piece)
                gap = largest_gap(&packer, size)
                packer.pieces[num_placed] = Piece(piece.offset, gap, pop_row(&packer, gap))
                num_placed += 1
                piece.offset += gap
                size = piece.length = piece.length - gap
                gap = smallest_gap(&packer, size)
            piece.row = pop_row(&packer, gap)
        push_row(&packer, gap - size, piece.row)
        packer.pieces[i] = piece
    shared.num_pieces = num_placed
    return num_rows


cdef void fill_empty_rows(
    Packer* packer, int32_t first_empty, Bounds bounds, const Group* group, PackStats* stats
) noexcept nogil:
    cdef int32_t* pieces_in = packer.below
    cdef Piece* pieces = packer.pieces
    cdef int64_t i, longest, donor = packer.num_pieces - 1
    cdef int32_t row, half
    memset(pieces_in, 0, first_empty * sizeof(int32_t))
    for i in range(packer.num_pieces):
        pieces_in[pieces[i].row] += 1
    for row in range(first_empty, group.num_rows):
        while donor >= 0 and pieces_in[pieces[donor].row] == 1:
            donor -= 1
        if donor >= 0:
            pieces_in[pieces[donor].row] -= 1
            pieces[donor].row, pieces_in[row] = row, 1
            continue
        longest = 0
        for i in range(packer.num_pieces):
            longest = i if pieces[i].length > pieces[longest].length else longest
        stats.cut += is_document(bounds, pieces[longest])
        half = pieces[longest].length // 2
        pieces[longest].length -= half
        i = packer.num_pieces
        pieces[i] = Piece(pieces[longest].offset + pieces[longest].length, half, row)
        packer.num_pieces += 1


cdef inline int64_t most_pieces_of(
    const Packer* packer, Bounds bounds, const Group* group
) noexcept nogil:
    """Besides one for each document: one for each row's worth of tokens, and each row's own cut."""
    return bounds.count + (group.stop - group.start) // packer.seq_len + 2 + group.num_rows


cdef inline bint fits_rows(const Packer* packer, const Group* group, int64_t tokens) noexcept nogil:
    """If not, the group's documents reach beyond the tokens that the source has."""
    return not group.num_rows or group.num_rows <= tokens <= group.num_rows * packer.seq_len


cdef int pack(Packer* packer, Bounds bounds, const Group* group, PackStats* stats) noexcept nogil:
    """Leaves the group's pieces in `packer.pieces`, each with its row."""
    cdef int64_t most_pieces = most_pieces_of(packer, bounds, group)
    if not lay_out(packer, most_pieces, most_pieces):
        return NO_MEMORY
    cut_documents(packer, bounds, group, stats)
    if not fits_rows(packer, group, stats.tokens):
        return BAD_INDEX
    sort_longest_first(packer)
    stats.rows = place_pieces(packer, bounds, group, stats)
    if stats.rows < group.num_rows:
        fill_empty_rows(packer, stats.rows, bounds, group, stats)
        stats.rows = group.num_rows
    return OK

# Reading the pieces of a plan: into compact rows, or straight on into the fields of a batch.
#
# Files are read, not mapped: a cold map fetches many times the bytes that it needs, grows the
# resident size, and turns an I/O error into SIGBUS.

cdef enum:
    MAX_HINTS = 256
    PIECES_A_PROBE = 4

cdef struct Job:  # what one call reads, and where it goes
    File* files
    Py_ssize_t num_files
    Py_ssize_t num_pieces
    const int64_t* row_of_piece
    const int64_t* file_of_piece
    const int64_t* offset_of_piece
    const int64_t* length_of_piece
    const int64_t* column_of_piece  # or NULL, if the pieces lie end to end
    const char** fetched  # for each piece, its tokens and its mask if Python has read them
    uint8_t* marks  # or NULL
    int64_t seq_len
    int width
    uint8_t* tokens  # the compact rows, or NULL
    const Row* first_row  # the fields, or NULL
    const void* editing  # see edits.pxi, or NULL

cdef struct Share:  # one thread's rows of a job
    const Job* job
    Py_ssize_t row  # the next to read
    Py_ssize_t stop
    Py_ssize_t piece  # the next to read; after a failure, the one that failed
    Py_ssize_t hinted_stop  # the pieces before this one are hinted, or likely to be cached
    bint stops_at_miss
    int outcome
    const File* file  # that was read last
    int64_t bad_index
    void* items  # room for a piece in any dtype
    uint8_t* mask  # room for the mask of a row's tokens
    bint has_mask

cdef struct Extent:  # of a piece's tokens, or of its mask
    File* file
    bint is_mask
    const char* fetched
    int64_t length  # in tokens
    int64_t offset_bytes
    int64_t num_bytes


cdef inline bint find_extent(
    const Job* job, Py_ssize_t piece, bint of_mask, Extent* extent
) noexcept nogil:
    """False if the piece does not lie within a file, or has no mask."""
    cdef int64_t index = job.file_of_piece[piece]
    cdef int64_t token = job.offset_of_piece[piece]
    extent.length = job.length_of_piece[piece]
    if not 0 <= index < job.num_files or extent.length < 0:
        return False
    cdef File* file = job.files[index].mask if of_mask else &job.files[index]
    if not file or not 0 <= token <= file.num_tokens - extent.length:
        return False
    extent.file, extent.is_mask = file, of_mask
    extent.fetched = job.fetched[2 * piece + of_mask] if job.fetched else NULL
    extent.offset_bytes = file.header_bytes + token * file.item_bytes
    extent.num_bytes = extent.length * file.item_bytes
    return True


cdef Py_ssize_t first_piece_of(const Job* job, Py_ssize_t row) noexcept nogil:
    cdef Py_ssize_t middle, low = 0, high = job.num_pieces
    while low < high:
        middle = (low + high) // 2
        if job.row_of_piece[middle] < row:
            low = middle + 1
        else:
            high = middle
    return low


cdef void hint_pieces_ahead(Share* share) noexcept nogil:
    """Tell the system of this piece and the next ones, so that the disk fetches them all at once.

    Their files must still be open when they are read, so the ring's size limits their number.
    """
    cdef const Job* job = share.job
    cdef Py_ssize_t piece, most = min(<int>MAX_HINTS, ring_size // 8)
    cdef Extent extent
    cdef int descriptor, of_mask
    share.hinted_stop = min(first_piece_of(job, share.stop), share.piece + 1 + most)
    for piece in range(share.piece, share.hinted_stop):
        for of_mask in range(2):
            if not find_extent(job, piece, of_mask, &extent):
                continue
            if acquire(extent.file, &descriptor) == OK:
                expect_read(descriptor, extent.num_bytes, extent.offset_bytes)
                release(extent.file, descriptor)


cdef int read_extent(Share* share, const Extent* extent, void* to) noexcept nogil:
    cdef int descriptor
    share.file = extent.file
    if extent.fetched:
        memcpy(to, extent.fetched, extent.num_bytes)
        return OK
    cdef int outcome = acquire(extent.file, &descriptor)
    if outcome != OK:
        return outcome
    # A hint costs a system call even for cached data, so hints start at the first miss. A read
    # that only probes the cache costs more than a plain one, so after a hit a few are plain.
    if share.piece < share.hinted_stop or extent.file.is_in_memory:
        outcome = read_fully(descriptor, to, extent.num_bytes, extent.offset_bytes)
    elif read_if_cached(descriptor, to, extent.num_bytes, extent.offset_bytes):
        outcome = OK
        if not extent.is_mask:
            share.hinted_stop = share.piece + PIECES_A_PROBE
    elif share.stops_at_miss:
        outcome = NOT_CACHED
    else:
        hint_pieces_ahead(share)
        outcome = read_fully(descriptor, to, extent.num_bytes, extent.offset_bytes)
    release(extent.file, descriptor)
    return outcome


cdef int read_mask(Share* share, int64_t column) noexcept nogil:
    cdef uint8_t* values = share.mask + column
    cdef Extent extent
    if not find_extent(share.job, share.piece, True, &extent):
        return BAD_PLACE
    if not share.has_mask:
        memset(share.mask, 1, share.job.seq_len + 8)
        share.has_mask = True
    cdef bint has_labels = extent.file.item_bytes > 1
    cdef int outcome = read_extent(share, &extent, share.items if has_labels else <void*>values)
    if outcome != OK:
        return outcome
    if has_labels:
        labels_to_mask(<uint8_t*>share.items, extent.file.item_bytes, extent.length, values)
    share.bad_index = first_bad_mask_value(values, extent.length)
    return OK if share.bad_index < 0 else BAD_MASK


cdef inline uint32_t finish_row(const Share* share, uint8_t* tokens) noexcept nogil:
    """Add the mask to the row's marks, and edit and assemble it if that is wanted.

    Returns the largest id that was read, or 0 if neither has looked at the ids.
    """
    cdef const Job* job = share.job
    cdef uint8_t* marks = <uint8_t*>marks_of_row(job.marks, share.row, job.seq_len)
    cdef uint32_t before_edits = 0, largest = 0
    if share.has_mask:  # a position's target is the next token
        mark_masked(marks + plane_bytes(job.seq_len), share.mask + 1, job.seq_len)
    if job.editing:
        before_edits = edit_row(share, tokens, marks)
    if job.first_row:
        largest = assemble_row(job.first_row[0], share.row, tokens, job.width, marks)
    return before_edits if job.editing else largest


cdef int read_row(Share* share, uint8_t* tokens, bint checks_each) noexcept nogil:
    """Lay the row's pieces into `tokens`, fill the rest with zeros, and finish it.

    Assembly finds the row's largest id on its way, which saves a pass over each piece to check its
    ids. Only if that may be too large is the row read again, with `checks_each`.
    """
    cdef const Job* job = share.job
    cdef Py_ssize_t first_piece = share.piece
    cdef int64_t column, filled = 0, room = job.seq_len + 1
    cdef uint64_t least_limit = ~0ULL
    cdef uint8_t* to
    cdef Extent extent
    cdef void* items
    cdef int outcome
    share.has_mask = False
    while share.piece < job.num_pieces and job.row_of_piece[share.piece] == share.row:
        column = job.column_of_piece[share.piece] if job.column_of_piece else filled
        if not find_extent(job, share.piece, False, &extent):
            return BAD_PLACE
        if not filled <= column <= room - extent.length:
            return BAD_PLACE
        if column > filled:
            memset(tokens + filled * job.width, 0, (column - filled) * job.width)
        to = tokens + column * job.width
        items = to if extent.file.item_bytes == job.width else share.items
        outcome = read_mask(share, column) if extent.file.mask else OK
        if outcome == OK:
            outcome = read_extent(share, &extent, items)
        if outcome != OK:
            return outcome
        if checks_each or items != to or extent.file.is_swapped:
            share.bad_index = convert(extent.file, items, extent.length, to, job.width)
            if share.bad_index >= 0:
                return BAD_ID
        else:
            least_limit = min(least_limit, extent.file.id_limit)
        filled = column + extent.length
        share.piece += 1
    memset(tokens + filled * job.width, 0, (room - filled) * job.width)
    if finish_row(share, tokens) < least_limit:
        return OK
    if job.editing:  # its marks are changed now, so leave the step to Python
        return BAD_ID
    share.piece = first_piece
    return read_row(share, tokens, True)


cdef void* read_share(void* argument) noexcept nogil:
    cdef Share* share = <Share*>argument
    cdef const Job* job = share.job
    cdef int64_t row_bytes = (job.seq_len + 1) * job.width
    cdef int64_t items_bytes = (job.seq_len + 1) * sizeof(uint64_t), mask_bytes = job.seq_len + 8
    share.items = malloc(items_bytes + mask_bytes + CACHE_LINE + row_bytes)
    share.piece = first_piece_of(job, share.row)
    if not share.items:
        share.outcome = NO_MEMORY
        return NULL
    share.mask = <uint8_t*>share.items + items_bytes
    # If no compact rows are wanted, every row passes through this buffer, which stays in the cache.
    cdef uint8_t* tokens = share.mask + mask_bytes
    tokens += -<size_t>tokens % CACHE_LINE
    while share.row < share.stop:
        if job.tokens:
            tokens = job.tokens + share.row * row_bytes
        share.outcome = read_row(share, tokens, not job.first_row)
        if share.outcome != OK:
            break
        share.row += 1
    finish_stores()
    free(share.items)
    return NULL


cdef void read_in_threads(Share* whole, int num_threads) noexcept nogil:
    """Read the rest of `whole`, and leave the first failure in it."""
    cdef Share shares[MAX_THREADS]
    cdef Py_ssize_t num_rows = whole.stop - whole.row
    cdef int i
    num_threads = min(num_threads, num_rows, <int>MAX_THREADS)
    for i in range(num_threads):
        shares[i] = whole[0]
        shares[i].row = whole.row + num_rows * i // num_threads
        shares[i].stop = whole.row + num_rows * (i + 1) // num_threads
    run_in_threads(read_share, shares, sizeof(Share), num_threads)
    for i in range(num_threads):
        if whole.outcome == OK:
            whole[0] = shares[i]


cdef void read_cached_rows(Share* whole) noexcept nogil:
    """Read up to the first row that is not in the page cache."""
    whole.stops_at_miss = True
    read_share(whole)
    whole.stops_at_miss = False
    if whole.outcome == NOT_CACHED:
        whole.outcome = OK


cdef void check_files_read(Share* whole) noexcept nogil:
    """See that no file has been written to, with one look at each."""
    cdef const Job* job = whole.job
    cdef uint8_t* is_checked = <uint8_t*>calloc(job.num_files // 8 + 1, 1)
    cdef Py_ssize_t piece = 0
    cdef int64_t index
    cdef File* file
    if not is_checked:
        whole.outcome = NO_MEMORY
    while piece < job.num_pieces and whole.outcome == OK:
        index = job.file_of_piece[piece]
        if 0 <= index < job.num_files and not bit_at(is_checked, index):
            set_bit(is_checked, index)
            file, whole.piece = &job.files[index], piece
            if file.path:
                whole.file, whole.outcome = file, look_at(file)
            if whole.outcome == OK and file.mask and file.mask.path:
                whole.file, whole.outcome = file.mask, look_at(file.mask)
        piece += 1
    free(is_checked)


cdef Share whole_job(const Job* job, Py_ssize_t first_row, Py_ssize_t num_rows) noexcept nogil:
    cdef Share whole
    memset(&whole, 0, sizeof(whole))
    whole.job, whole.row, whole.stop = job, first_row, num_rows
    return whole


cdef void run_job(Share* whole, int num_threads, bint cached_first) noexcept nogil:
    if cached_first and num_threads > 1:
        read_cached_rows(whole)
    if whole.outcome == OK:
        read_in_threads(whole, num_threads)
    if whole.outcome == OK:
        check_files_read(whole)

# Reading the pieces of a plan: into compact rows, or straight on into the fields of a batch.
#
# Files are read, not mapped: a cold map fetches many times the bytes that it needs, grows the
# resident size, and turns an I/O error into SIGBUS.

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass
    int pthread_create(pthread_t*, const void*, void* (*)(void*) noexcept nogil, void*)
    int pthread_join(pthread_t, void**)

cdef enum:
    MAX_THREADS = 256
    MAX_HINTS = 256

cdef struct Job:  # what one call reads, and where it goes
    File* files
    Py_ssize_t num_files
    Py_ssize_t num_pieces
    const int64_t* row_of_piece
    const int64_t* file_of_piece
    const int64_t* offset_of_piece
    const int64_t* length_of_piece
    const char** fetched  # for each piece, its bytes if they are in memory already; or NULL
    const uint8_t* marks  # or NULL
    int64_t seq_len
    int width
    uint8_t* tokens  # the compact rows, or NULL
    const Row* first_row  # the fields, or NULL

cdef struct Share:  # one thread's rows of a job
    const Job* job
    Py_ssize_t row  # the next to read
    Py_ssize_t stop
    Py_ssize_t piece  # the next to read; after a failure, the one that failed
    Py_ssize_t hinted_stop  # the system has been told of the pieces before this one
    bint stops_at_miss
    int outcome
    int64_t bad_index
    bint has_thread
    pthread_t thread

cdef struct Place:  # of a piece
    File* file
    int64_t length  # in tokens
    int64_t offset_bytes
    int64_t num_bytes


cdef inline bint find_place(const Job* job, Py_ssize_t piece, Place* place) noexcept nogil:
    """False if the piece does not lie within a file."""
    cdef int64_t index = job.file_of_piece[piece]
    cdef int64_t token = job.offset_of_piece[piece]
    place.length = job.length_of_piece[piece]
    if not 0 <= index < job.num_files or place.length < 0:
        return False
    cdef File* file = &job.files[index]
    if not 0 <= token <= file.num_tokens - place.length:
        return False
    place.file = file
    place.offset_bytes = file.header_bytes + token * file.item_bytes
    place.num_bytes = place.length * file.item_bytes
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
    """Tell the system of the next pieces, so that the disk fetches them all at once.

    Their files must still be open when they are read, so the ring's size limits their number.
    """
    cdef const Job* job = share.job
    cdef Py_ssize_t piece, most = min(<int>MAX_HINTS, ring_size // 4)
    cdef Place place
    cdef int descriptor
    share.hinted_stop = min(first_piece_of(job, share.stop), share.piece + 1 + most)
    for piece in range(share.piece + 1, share.hinted_stop):
        if job.fetched and job.fetched[piece]:
            continue
        if find_place(job, piece, &place) and acquire(place.file, &descriptor) == OK:
            expect_read(descriptor, place.num_bytes, place.offset_bytes)
            release(place.file, descriptor)


cdef int read_piece(Share* share, const Place* place, void* items) noexcept nogil:
    cdef int descriptor
    if share.job.fetched and share.job.fetched[share.piece]:
        memcpy(items, share.job.fetched[share.piece], place.num_bytes)
        return OK
    cdef int outcome = acquire(place.file, &descriptor)
    if outcome != OK:
        return outcome
    # A hint costs a system call even for cached data, so hints start at the first miss.
    if share.piece < share.hinted_stop:
        outcome = read_fully(descriptor, items, place.num_bytes, place.offset_bytes)
    elif read_if_cached(descriptor, items, place.num_bytes, place.offset_bytes):
        outcome = OK
    elif share.stops_at_miss:
        outcome = NOT_CACHED
    else:
        hint_pieces_ahead(share)
        outcome = read_fully(descriptor, items, place.num_bytes, place.offset_bytes)
    release(place.file, descriptor)
    return outcome


cdef inline uint32_t assemble_if_wanted(const Share* share, const void* tokens) noexcept nogil:
    cdef const Job* job = share.job
    if not job.first_row:
        return 0
    cdef const uint8_t* marks = marks_of_row(job.marks, share.row, job.seq_len)
    return assemble_row(job.first_row[0], share.row, tokens, job.width, marks)


cdef int read_row(Share* share, uint8_t* tokens, void* scratch) noexcept nogil:
    """Lay the row's pieces end to end in `tokens`, fill the rest with zeros, and assemble it."""
    cdef const Job* job = share.job
    cdef int64_t room = job.seq_len + 1
    cdef uint8_t* free_space = tokens
    cdef Place place
    cdef void* items
    cdef bint is_window, is_assembled = False
    cdef int outcome
    while share.piece < job.num_pieces and job.row_of_piece[share.piece] == share.row:
        if not find_place(job, share.piece, &place) or place.length > room:
            return BAD_PLACE
        items = free_space if place.file.item_bytes == job.width else scratch
        outcome = read_piece(share, &place, items)
        if outcome != OK:
            return outcome
        # The fast case is a whole window. Assembly finds its largest id on the way, which saves
        # the pass that `convert` makes to check the ids.
        is_window = place.length > job.seq_len and items == tokens and not place.file.is_swapped
        is_assembled = (
            is_window and job.first_row and assemble_if_wanted(share, tokens) < place.file.id_limit
        )
        if not is_assembled:
            share.bad_index = convert(place.file, items, place.length, free_space, job.width)
            if share.bad_index >= 0:
                return BAD_ID
        free_space += place.length * job.width
        room -= place.length
        share.piece += 1
    if not is_assembled:
        memset(free_space, 0, room * job.width)
        assemble_if_wanted(share, tokens)
    return OK


cdef void* read_share(void* argument) noexcept nogil:
    cdef Share* share = <Share*>argument
    cdef const Job* job = share.job
    cdef int64_t row_bytes = (job.seq_len + 1) * job.width
    cdef int64_t scratch_bytes = (job.seq_len + 1) * sizeof(uint64_t)
    cdef uint8_t* scratch = <uint8_t*>malloc(scratch_bytes + CACHE_LINE + row_bytes)
    share.piece = first_piece_of(job, share.row)
    if not scratch:
        share.outcome = NO_MEMORY
        return NULL
    # If no compact rows are wanted, every row passes through this buffer, which stays in the cache.
    cdef uint8_t* tokens = scratch + scratch_bytes
    tokens += -<size_t>tokens % CACHE_LINE
    while share.row < share.stop:
        if job.tokens:
            tokens = job.tokens + share.row * row_bytes
        share.outcome = read_row(share, tokens, scratch)
        if share.outcome != OK:
            break
        share.row += 1
    free(scratch)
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
        if i > 0:
            shares[i].has_thread = not pthread_create(
                &shares[i].thread, NULL, read_share, &shares[i]
            )
    for i in range(num_threads):
        if shares[i].has_thread:
            pthread_join(shares[i].thread, NULL)
        else:
            read_share(&shares[i])
        if whole.outcome == OK:
            whole[0] = shares[i]


cdef void read_cached_rows(Share* whole) noexcept nogil:
    """Read up to the first row that is not in the page cache."""
    whole.stops_at_miss = True
    read_share(whole)
    whole.stops_at_miss = False
    if whole.outcome == NOT_CACHED:
        whole.outcome = OK


@cython.final
@cython.auto_pickle(False)
cdef class FileTable:
    """Token files to read rows from, in tokens of `width` bytes. It opens them on demand.

    Each of `entries` has the attributes of a `FileEntry` of tokens/reader.py.
    """

    cdef File* files
    cdef Py_ssize_t num_files
    cdef list paths  # keeps alive the bytes that each `File.path` points to
    cdef int64_t seq_len
    cdef int width

    def __cinit__(self, tuple entries not None, int64_t seq_len, int width):
        cdef File* file
        cdef bytes path
        require(0 < seq_len < INT32_MAX, "seq_len must be from 1 to 2**31 - 2")
        require(width in (2, 4), "width must be 2 or 4")
        self.seq_len, self.width, self.paths = seq_len, width, []
        self.files = <File*>calloc(len(entries) + 1, sizeof(File))
        if not self.files:
            raise MemoryError()
        for entry in entries:
            file = &self.files[self.num_files]
            path, file.size_bytes = entry.path, entry.size_bytes
            file.header_bytes, file.item_bytes = entry.header_bytes, entry.item_bytes
            file.head_bytes, file.head_checksum = entry.head_bytes, entry.head_checksum
            file.is_swapped, file.id_limit = entry.is_swapped, entry.id_limit
            require(path is not None and 0 not in path, "a path must be bytes other than NUL")
            require(file.item_bytes in (1, 2, 4, 8), "item_bytes must be 1, 2, 4 or 8")
            require(0 <= file.header_bytes <= file.size_bytes, "the header must be in the file")
            require(0 <= file.head_bytes <= MAX_HEAD_BYTES, "head_bytes is out of range")
            require(file.id_limit <= 1ULL << 8 * width, "every id must fit in the width")
            self.paths.append(path)
            file.path = path
            file.num_tokens = (file.size_bytes - file.header_bytes) // file.item_bytes
            file.slot = -1
            self.num_files += 1
        with nogil:
            fit_ring_to_limit()

    def __dealloc__(self):
        cdef Py_ssize_t i
        for i in range(self.num_files):
            forget(&self.files[i])
        free(self.files)

    cpdef tuple read(
        self,
        plan,
        Assembly assembly=None,
        tokens=None,
        int num_threads=1,
        list fetched=None,
        bint cached_first=True,
    ):
        """Read the rows of a `Plan` into the fields of `assembly`, or into `tokens`, or both.

        `fetched` may give, for each piece, the bytes that are stored for it, or None to have it
        read from its local file. With `cached_first`, threads start only at the first piece that
        is not in the page cache. It returns None, or (piece, cause, detail) for the first piece
        that failed: "short", "changed", "id" with its index in the piece, or "errno" with a value.
        """
        source, _, row, file, offset, length, marks = plan
        cdef Py_ssize_t num_rows = len(source)
        cdef Held rows = hold_numbers(row), files = hold_numbers(file)
        cdef Held offsets = hold_numbers(offset), lengths = hold_numbers(length)
        cdef Held held_marks = hold_rows(marks, 1, num_rows, marks_bytes(self.seq_len), 0)
        cdef Held held_tokens = hold_output(tokens, 1, num_rows, (self.seq_len + 1) * self.width)
        cdef Job job = Job(
            files=self.files,
            num_files=self.num_files,
            num_pieces=rows.view.shape[0],
            row_of_piece=<const int64_t*>rows.view.buf,
            file_of_piece=<const int64_t*>files.view.buf,
            offset_of_piece=<const int64_t*>offsets.view.buf,
            length_of_piece=<const int64_t*>lengths.view.buf,
            fetched=NULL,
            marks=<const uint8_t*>held_marks.view.buf,
            seq_len=self.seq_len,
            width=self.width,
            tokens=<uint8_t*>held_tokens.view.buf,
            first_row=NULL,
        )
        require(
            job.num_pieces == files.view.shape[0] == offsets.view.shape[0] == lengths.view.shape[0],
            "each piece must have a row, a file, an offset and a length",
        )
        require(are_rising_rows(&job, num_rows), "the pieces must be in the order of their rows")
        require(num_threads > 0, "num_threads must be positive")
        require(<size_t>job.tokens % self.width == 0, "the tokens must be aligned")
        if assembly is not None:
            require(
                assembly.num_rows == num_rows and assembly.first_row.seq_len == self.seq_len,
                "the assembly must have these rows and this seq_len",
            )
            job.first_row = &assembly.first_row
        if num_rows == 0:
            return None
        cdef Share whole
        memset(&whole, 0, sizeof(whole))
        whole.job, whole.stop = &job, num_rows
        cdef tuple kept = None if fetched is None else tuple(fetched)
        if kept is not None:
            job.fetched = pointers_to_fetched(&job, kept)
        with nogil:
            if cached_first and num_threads > 1:
                read_cached_rows(&whole)
            if whole.outcome == OK:
                read_in_threads(&whole, num_threads)
        free(job.fetched)
        return failure_of(&whole)


cdef bint are_rising_rows(const Job* job, Py_ssize_t num_rows) noexcept:
    cdef int64_t row = 0
    cdef Py_ssize_t piece
    for piece in range(job.num_pieces):
        if not row <= job.row_of_piece[piece] < num_rows:
            return False
        row = job.row_of_piece[piece]
    return True


cdef const char** pointers_to_fetched(const Job* job, tuple fetched) except NULL:
    cdef Place place
    cdef Py_ssize_t piece
    require(len(fetched) == job.num_pieces, "fetched must have an entry for each piece")
    for piece, data in enumerate(fetched):
        if data is not None:
            require(type(data) is bytes and find_place(job, piece, &place), "no such piece")
            require(len(data) == place.num_bytes, "what is fetched must have its piece's size")
    cdef const char** pointers = <const char**>calloc(job.num_pieces + 1, sizeof(char*))
    if not pointers:
        raise MemoryError()
    for piece, data in enumerate(fetched):
        if data is not None:
            pointers[piece] = <bytes>data
    return pointers


cdef tuple failure_of(const Share* share):
    cdef const Job* job = share.job
    if share.outcome == OK:
        return None
    if share.outcome == NO_MEMORY:
        raise MemoryError()
    if share.outcome == BAD_PLACE:
        raise IndexError(
            f"{job.length_of_piece[share.piece]} tokens at {job.offset_of_piece[share.piece]} are "
            f"not in file {job.file_of_piece[share.piece]}, or do not fit in their row"
        )
    if share.outcome == BAD_ID:
        return share.piece, "id", share.bad_index
    if share.outcome < 0:
        return share.piece, "short" if share.outcome == SHORT_READ else "changed", 0
    return share.piece, "errno", share.outcome

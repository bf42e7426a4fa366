# Reading many windows, as they are or straight on into the fields of a batch.
#
# Files are read, not mapped: a cold map fetches many times the bytes that it needs, grows the
# resident size, and turns an I/O error into SIGBUS.

from libc.errno cimport ENOMEM


cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass
    int pthread_create(pthread_t*, const void*, void* (*)(void*) noexcept nogil, void*)
    int pthread_join(pthread_t, void**)

cdef enum:
    MAX_THREADS = 256
    MAX_HINTS = 256

cdef struct Share:  # one thread's rows of a call
    File* files
    Py_ssize_t num_files
    const int64_t* file_of_row
    const int64_t* offset_of_row
    int64_t window_tokens
    int width
    uint8_t* windows  # where the windows stay, or NULL
    const Row* first_row  # where their fields go, or NULL
    Py_ssize_t row  # the next to read; after a failure, the one that failed
    Py_ssize_t stop
    Py_ssize_t hinted_stop
    bint stops_at_miss
    int outcome
    int64_t bad_index
    bint has_thread
    pthread_t thread


cdef inline File* place_of(const Share* share, Py_ssize_t row, int64_t* offset) noexcept nogil:
    """The file of a row and its offset in bytes, or NULL if there is no such window."""
    cdef int64_t index = share.file_of_row[row]
    cdef int64_t token = share.offset_of_row[row]
    if not 0 <= index < share.num_files:
        return NULL
    cdef File* file = &share.files[index]
    cdef int64_t num_tokens = (file.size_bytes - file.header_bytes) // file.item_bytes
    if not 0 <= token <= num_tokens - share.window_tokens:
        return NULL
    offset[0] = file.header_bytes + token * file.item_bytes
    return file


cdef void hint_rows_ahead(Share* share) noexcept nogil:
    """Have the disk fetch the next rows all at once: no more than can keep their files open."""
    cdef Py_ssize_t row
    cdef int64_t offset
    cdef int descriptor
    cdef File* file
    share.hinted_stop = min(share.stop, share.row + 1 + min(<int>MAX_HINTS, ring_size // 4))
    for row in range(share.row + 1, share.hinted_stop):
        file = place_of(share, row, &offset)
        if file and acquire(file, &descriptor) == OK:
            expect_read(descriptor, share.window_tokens * file.item_bytes, offset)
            release(file, descriptor)


cdef int read_items(Share* share, File* file, int64_t offset, void* items) noexcept nogil:
    cdef int descriptor
    cdef int outcome = acquire(file, &descriptor)
    if outcome != OK:
        return outcome
    cdef int64_t num_bytes = share.window_tokens * file.item_bytes
    # A hint costs a system call even for cached data, so hints start at the first miss.
    if share.row < share.hinted_stop:
        outcome = read_fully(descriptor, items, num_bytes, offset)
    elif read_if_cached(descriptor, items, num_bytes, offset):
        outcome = OK
    elif share.stops_at_miss:
        outcome = NOT_CACHED
    else:
        hint_rows_ahead(share)
        outcome = read_fully(descriptor, items, num_bytes, offset)
    release(file, descriptor)
    return outcome


cdef inline uint32_t assemble_if_wanted(const Share* share, const void* window) noexcept nogil:
    if not share.first_row:
        return 0
    return assemble_row(share.first_row[0], share.row, window, share.width)


cdef int read_row(Share* share, void* window, void* scratch) noexcept nogil:
    cdef int64_t offset
    cdef File* file = place_of(share, share.row, &offset)
    if not file:
        return BAD_PLACE
    cdef void* items = window if file.item_bytes == share.width else scratch
    cdef int outcome = read_items(share, file, offset, items)
    if outcome != OK:
        return outcome
    # Assembly finds the largest id on its way, so most windows need no pass of their own.
    if share.first_row and items == window and not file.is_swapped:
        if assemble_if_wanted(share, window) < file.id_limit:
            return OK
    share.bad_index = convert(file, items, share.window_tokens, window, share.width)
    if share.bad_index >= 0:
        return BAD_ID
    assemble_if_wanted(share, window)
    return OK


cdef void* read_share(void* argument) noexcept nogil:
    cdef Share* share = <Share*>argument
    cdef int64_t window_bytes = share.window_tokens * share.width
    cdef int64_t scratch_bytes = share.window_tokens * sizeof(uint64_t)
    cdef uint8_t* scratch = <uint8_t*>malloc(scratch_bytes + CACHE_LINE + window_bytes)
    if not scratch:
        share.outcome = ENOMEM
        return NULL
    # Without `windows`, every row passes through this one place, which stays in the cache.
    cdef uint8_t* window = scratch + scratch_bytes
    window += -<size_t>window % CACHE_LINE
    while share.row < share.stop:
        if share.windows:
            window = share.windows + share.row * window_bytes
        if share.file_of_row[share.row] == -1:
            memset(window, 0, window_bytes)
            assemble_if_wanted(share, window)
        else:
            share.outcome = read_row(share, window, scratch)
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
    """Read up to the first row that would have to wait."""
    whole.stops_at_miss = True
    read_share(whole)
    whole.stops_at_miss = False
    if whole.outcome == NOT_CACHED:
        whole.outcome = OK


@cython.final
@cython.auto_pickle(False)
cdef class FileTable:
    """Token files to read windows from, in tokens of `width` bytes. It opens them on demand.

    Each of `entries` is (path, size_bytes, header_bytes, head_bytes, head_checksum, item_bytes,
    is_swapped, id_limit).
    """

    cdef File* files
    cdef Py_ssize_t num_files
    cdef list paths  # owns what the files point to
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
            (
                path, file.size_bytes, file.header_bytes, file.head_bytes, file.head_checksum,
                file.item_bytes, file.is_swapped, file.id_limit,
            ) = entry
            require(path is not None and 0 not in path, "a path must be bytes other than NUL")
            require(file.item_bytes in (1, 2, 4, 8), "item_bytes must be 1, 2, 4 or 8")
            require(0 <= file.header_bytes <= file.size_bytes, "the header must be in the file")
            require(0 <= file.head_bytes <= MAX_HEAD_BYTES, "head_bytes is out of range")
            require(file.id_limit <= 1ULL << 8 * width, "every id must fit in the width")
            self.paths.append(path)
            file.path = path
            file.slot = -1
            self.num_files += 1
        with nogil:
            fit_ring_to_limit()

    def __dealloc__(self):
        cdef Py_ssize_t i
        for i in range(self.num_files):
            forget(&self.files[i])
        free(self.files)

    def read(self, files, offsets, windows, Assembly assembly, int num_threads, bint cached_first):
        """Read each row's window into `windows` and `assembly`, either of which may be None.

        File -1 gives zeros. Returns None, or (row, cause, detail) for the first row that failed:
        "short", "changed", "id" with the index in the window, or "errno" with its value.
        With `cached_first`, threads start only at the first window that is not in the page cache.
        """
        cdef Held held_files = hold_numbers(files), held_offsets = hold_numbers(offsets)
        cdef Py_ssize_t num_rows = held_files.view.shape[0]
        cdef Held held_windows = hold_output(windows, 1, num_rows, (self.seq_len + 1) * self.width)
        cdef Share whole
        memset(&whole, 0, sizeof(whole))
        whole.windows = <uint8_t*>held_windows.view.buf
        require(held_offsets.view.shape[0] == num_rows, "there must be an offset for each file")
        require(num_threads > 0, "num_threads must be positive")
        require(<size_t>whole.windows % self.width == 0, "windows misalign")
        if assembly is not None:
            require(
                assembly.num_rows == num_rows and assembly.first_row.seq_len == self.seq_len,
                "the assembly must have these rows and this seq_len",
            )
            whole.first_row = &assembly.first_row
        if num_rows == 0:
            return None
        whole.files, whole.num_files = self.files, self.num_files
        whole.file_of_row = <const int64_t*>held_files.view.buf
        whole.offset_of_row = <const int64_t*>held_offsets.view.buf
        whole.stop, whole.window_tokens, whole.width = num_rows, self.seq_len + 1, self.width
        with nogil:
            if cached_first and num_threads > 1:
                read_cached_rows(&whole)
            if whole.outcome == OK:
                read_in_threads(&whole, num_threads)
        if whole.outcome == OK:
            return None
        if whole.outcome == BAD_PLACE:
            raise IndexError(f"file {files[whole.row]} has no window at {offsets[whole.row]}")
        if whole.outcome == BAD_ID:
            return whole.row, "id", whole.bad_index
        if whole.outcome < 0:
            return whole.row, "short" if whole.outcome == SHORT_READ else "changed", 0
        return whole.row, "errno", whole.outcome

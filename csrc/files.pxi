# The files that a stream reads: tokens, masks or indexes.

@cython.final
@cython.auto_pickle(False)
cdef class Files:
    """Each of `entries` is a `FileEntry` of storage/ranges.py. Files are opened on demand."""

    cdef File* files
    cdef Py_ssize_t count
    cdef list paths  # keeps alive the bytes that each `File.path` points to
    cdef bint has_masks
    cdef uint64_t largest_limit

    def __cinit__(self, tuple entries not None):
        cdef File* file
        cdef bytes path
        cdef Py_ssize_t mask
        self.paths = []
        self.files = <File*>calloc(len(entries) + 1, sizeof(File))
        if not self.files:
            raise MemoryError()
        for entry in entries:
            file = &self.files[self.count]
            path, file.size_bytes, mask = entry.path, entry.size_bytes, entry.mask
            file.header_bytes, file.item_bytes = entry.header_bytes, entry.item_bytes
            file.head_bytes, file.head_checksum = entry.head_bytes, entry.head_checksum
            file.is_swapped, file.id_limit = entry.is_swapped, entry.id_limit
            file.has_time, file.time = entry.time is not None, entry.time or 0
            require(path is None or 0 not in path, "a path must be bytes other than NUL")
            require(file.item_bytes in (1, 2, 4, 8), "item_bytes must be 1, 2, 4 or 8")
            require(0 <= file.header_bytes <= file.size_bytes, "the header must be in the file")
            require(0 <= file.head_bytes <= MAX_HEAD_BYTES, "head_bytes is out of range")
            require(-1 <= mask < len(entries), "a mask must be one of the files, or -1")
            self.paths.append(path)
            if path is not None:
                file.path = path
            file.num_tokens = (file.size_bytes - file.header_bytes) // file.item_bytes
            file.mask = &self.files[mask] if mask >= 0 else NULL
            file.slot = -1
            self.has_masks |= mask >= 0
            self.largest_limit = max(self.largest_limit, file.id_limit)
            self.count += 1
        with nogil:
            fit_ring_to_limit()

    def __dealloc__(self):
        cdef Py_ssize_t i
        for i in range(self.count):
            forget(&self.files[i])
        free(self.files)

    def drop(self, Py_ssize_t index, bint accept_new_time):
        """Make the next read of a file open it again, and check that it is the same."""
        require(0 <= index < self.count, "there is no such file")
        with nogil:
            forget(&self.files[index])
        if accept_new_time:
            self.files[index].has_time = False


cdef struct Range:  # as in storage/ranges.py
    int64_t file
    int64_t offset_bytes
    int64_t num_bytes


cdef const char* fetched_bytes(dict fetched, Range at) noexcept:
    """NULL unless Python has got these bytes."""
    data = fetched.get((at.file, at.offset_bytes, at.num_bytes))
    if type(data) is not bytes or len(<bytes>data) != at.num_bytes:
        return NULL
    return <bytes>data


cdef tuple cause_of(int outcome):
    """An outcome as Python gets it: a word, and for "errno" its value."""
    if outcome == NO_MEMORY:
        raise MemoryError()
    if outcome > 0:
        return "errno", outcome
    return CAUSES[outcome], 0


cdef dict CAUSES = {
    SHORT_READ: "short",
    CHANGED: "changed",
    TOUCHED: "touched",
    BAD_ID: "id",
    BAD_MASK: "mask",
    BAD_INDEX: "index",
    NO_PATH: "no path",
}

# The process's open files: a ring of bounded size, shared by all readers and threads.
#
# A file is pinned while a thread reads it, and a pinned file is never closed.

from libc.errno cimport EINTR, EMFILE, errno
from posix.fcntl cimport F_SETFL, O_CLOEXEC, O_NONBLOCK, O_RDONLY, fcntl, open as open_path
from posix.resource cimport RLIMIT_NOFILE, getrlimit, rlimit
from posix.unistd cimport close, pread


cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass
    int pthread_mutex_init(pthread_mutex_t*, const void*)
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)
    int pthread_atfork(
        void (*)() noexcept nogil, void (*)() noexcept nogil, void (*)() noexcept nogil
    )

cdef extern from "linux_io.h" nogil:
    int size_and_time(int descriptor, int64_t* size_bytes, uint64_t* nanoseconds)
    bint is_memory_file_system(int descriptor)
    void expect_random_reads(int descriptor)
    void expect_read(int descriptor, int64_t num_bytes, int64_t offset_bytes)
    bint read_if_cached(int descriptor, void* to, int64_t num_bytes, int64_t offset_bytes)

cdef enum:
    MAX_OPEN_FILES = 4096
    MAX_HEAD_BYTES = 512

cdef enum Outcome:  # positive outcomes are values of errno
    OK = 0
    SHORT_READ = -1
    CHANGED = -2
    BAD_ID = -3
    BAD_PLACE = -4
    NOT_CACHED = -5
    NO_MEMORY = -6
    TOUCHED = -7  # its size or its time is not what it was
    BAD_MASK = -8
    BAD_INDEX = -9
    NO_PATH = -10
    TO_DO = -11

cdef struct File:
    const char* path  # or NULL, if only Python can get its bytes
    int64_t size_bytes
    int64_t header_bytes
    int64_t num_tokens
    int64_t head_bytes  # of the first tokens, which `head_checksum` covers
    uint64_t head_checksum
    int item_bytes
    bint is_swapped
    uint64_t id_limit
    File* mask  # or NULL
    bint has_time
    uint64_t time  # of its last change
    bint was_opened
    bint is_in_memory
    int slot  # in the ring, or -1
    int descriptor
    int pins
    bint is_stale  # the descriptor is to be closed as soon as it is not pinned

cdef pthread_mutex_t ring_lock
cdef File* ring[MAX_OPEN_FILES]
cdef int ring_size = 1
cdef int ring_hand = 0


cdef void lock_ring() noexcept nogil:
    pthread_mutex_lock(&ring_lock)


cdef void unlock_ring() noexcept nogil:
    pthread_mutex_unlock(&ring_lock)


pthread_mutex_init(&ring_lock, NULL)
pthread_atfork(lock_ring, unlock_ring, unlock_ring)  # so that no child inherits a held lock


cdef uint64_t checksum_of(const uint8_t* data, Py_ssize_t num_bytes) noexcept nogil:
    cdef uint64_t total = 0
    cdef Py_ssize_t i
    for i in range(num_bytes):
        total += mix(GAMMA * (i << 8 | data[i]))
    return total


def checksum(bytes data not None):
    """The checksum by which a reader recognizes a file's first tokens."""
    return checksum_of(<const uint8_t*><const char*>data, len(data))


cdef int read_fully(int descriptor, void* to, int64_t num_bytes, int64_t offset) noexcept nogil:
    cdef int64_t got, done = 0
    while done < num_bytes:
        got = pread(descriptor, <char*>to + done, num_bytes - done, offset + done)
        if got > 0:
            done += got
        elif got == 0:
            return SHORT_READ
        elif errno != EINTR:
            return errno
    return OK


cdef int check_unchanged(File* file, int descriptor) noexcept nogil:
    """For a new descriptor. A file without a time gets the one that it has now."""
    cdef uint8_t head[MAX_HEAD_BYTES]
    cdef int64_t size_bytes
    cdef uint64_t time
    if size_and_time(descriptor, &size_bytes, &time) != 0:
        return errno
    if size_bytes != file.size_bytes:
        return CHANGED
    cdef int outcome = read_fully(descriptor, head, file.head_bytes, file.header_bytes)
    if outcome != OK:
        return outcome
    if checksum_of(head, file.head_bytes) != file.head_checksum:
        return CHANGED
    if not file.was_opened:
        file.is_in_memory, file.was_opened = is_memory_file_system(descriptor), True
    if not file.has_time:
        lock_ring()
        file.time, file.has_time = time, True
        unlock_ring()
    return OK if time == file.time else TOUCHED


cdef int open_unchanged(File* file, int* descriptor) noexcept nogil:
    cdef int outcome
    while True:
        # O_NONBLOCK keeps a pipe in the file's place from hanging us.
        descriptor[0] = open_path(file.path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)
        if descriptor[0] >= 0:
            break
        if errno != EINTR:
            return errno
    fcntl(descriptor[0], F_SETFL, 0)  # with the flag on, some file systems fail slow reads
    expect_random_reads(descriptor[0])
    outcome = check_unchanged(file, descriptor[0])
    if outcome != OK:
        close(descriptor[0])
    return outcome


cdef int vacate(int slot) noexcept nogil:
    """With the lock held, empty a slot. Returns the descriptor to close, or -1."""
    cdef File* file = ring[slot]
    if not file:
        return -1
    ring[slot] = NULL
    file.slot, file.is_stale = -1, False
    return file.descriptor


cdef bint close_idle_files(int first_slot) noexcept nogil:
    """With the lock held, close the files that are not pinned. True if there was one."""
    cdef bint has_closed = False
    cdef int slot
    for slot in range(first_slot, MAX_OPEN_FILES):
        if ring[slot] and ring[slot].pins == 0:
            close(vacate(slot))
            has_closed = True
    return has_closed


cdef bint give_way() noexcept nogil:
    """The process is out of descriptors: close the idle ones and halve the ring.

    False if that frees nothing.
    """
    global ring_size
    lock_ring()
    cdef bint has_given = close_idle_files(0) or ring_size > 1
    ring_size = max(1, ring_size // 2)
    unlock_ring()
    return has_given


cdef int admit(File* file, int descriptor) noexcept nogil:
    """With the lock held, pin `file` in the next slot that is not pinned, if there is one.

    Returns the descriptor to close, or -1.
    """
    global ring_hand
    cdef int evicted, _attempt
    for _attempt in range(ring_size):
        ring_hand = (ring_hand + 1) % ring_size
        if not ring[ring_hand] or ring[ring_hand].pins == 0:
            evicted = vacate(ring_hand)
            ring[ring_hand] = file
            file.slot, file.descriptor, file.pins = ring_hand, descriptor, 1
            return evicted
    return -1


cdef int acquire(File* file, int* descriptor) noexcept nogil:
    """Get a descriptor for `file`, which stays open until `release`."""
    cdef int outcome, evicted = -1
    cdef bint is_open
    if not file.path:
        return NO_PATH
    lock_ring()
    is_open = file.slot >= 0 and not file.is_stale
    if is_open:
        file.pins += 1
        descriptor[0] = file.descriptor
    unlock_ring()
    if is_open:
        return OK
    outcome = open_unchanged(file, descriptor)  # slow on a network, so outside the lock
    while outcome == EMFILE and give_way():
        outcome = open_unchanged(file, descriptor)
    if outcome != OK:
        return outcome
    lock_ring()
    if file.slot < 0:  # if another thread has opened it meanwhile, `release` closes ours
        evicted = admit(file, descriptor[0])
    unlock_ring()
    if evicted >= 0:
        close(evicted)
    return OK


cdef void release(File* file, int descriptor) noexcept nogil:
    cdef bint is_kept
    lock_ring()
    is_kept = file.slot >= 0 and file.descriptor == descriptor
    if is_kept:
        file.pins -= 1
        if file.is_stale and file.pins == 0:
            vacate(file.slot)
            is_kept = False
    unlock_ring()
    if not is_kept:
        close(descriptor)


cdef int look_at(File* file) noexcept nogil:
    """For after reading: a file that was overwritten in place keeps its descriptor."""
    cdef int64_t size_bytes
    cdef uint64_t time
    cdef int descriptor, outcome = acquire(file, &descriptor)
    if outcome != OK:
        return outcome
    if size_and_time(descriptor, &size_bytes, &time) != 0:
        outcome = errno
    elif size_bytes != file.size_bytes or time != file.time:
        outcome = TOUCHED
    release(file, descriptor)
    return outcome


cdef void forget(File* file) noexcept nogil:
    """Close a file's descriptor, as soon as no thread reads from it."""
    cdef int descriptor = -1
    lock_ring()
    if file.slot >= 0 and file.pins:
        file.is_stale = True
    elif file.slot >= 0:
        descriptor = vacate(file.slot)
    unlock_ring()
    if descriptor >= 0:
        close(descriptor)


cdef void fit_ring_to_limit() noexcept nogil:
    """Take a quarter of `ulimit -n`, and leave the rest to the trainer."""
    global ring_size
    cdef rlimit limit
    if getrlimit(RLIMIT_NOFILE, &limit) != 0:
        return
    lock_ring()
    ring_size = max(1, <int>min(limit.rlim_cur // 4, <uint64_t>MAX_OPEN_FILES))
    close_idle_files(ring_size)
    unlock_ring()

# Threads that last for one call, to keep several reads in flight.

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass
    int pthread_create(pthread_t*, const void*, void* (*)(void*) noexcept nogil, void*)
    int pthread_join(pthread_t, void**)

cdef enum:
    MAX_THREADS = 256

ctypedef void* (*Work)(void*) noexcept nogil


cdef void run_in_threads(Work work, void* shares, size_t share_bytes, int count) noexcept nogil:
    """Call `work` on each of `count` shares. This thread takes the first, and any without one."""
    cdef pthread_t threads[MAX_THREADS]
    cdef bint has_thread[MAX_THREADS]
    cdef int i
    for i in range(count):
        has_thread[i] = i > 0 and not pthread_create(
            &threads[i], NULL, work, <char*>shares + i * share_bytes
        )
    for i in range(count):
        if has_thread[i]:
            pthread_join(threads[i], NULL)
        else:
            work(<char*>shares + i * share_bytes)

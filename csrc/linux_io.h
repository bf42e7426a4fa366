/* Calls that only speed up reading, behind guards for systems that lack them. */
#ifndef PIPELINE_DATA_LINUX_IO_H
#define PIPELINE_DATA_LINUX_IO_H

#include <fcntl.h>
#include <stdint.h>
#include <sys/uio.h>

/* Turns read-ahead off: the bytes after a window are of no use. */
static inline void expect_random_reads(int descriptor) {
#ifdef POSIX_FADV_RANDOM
    (void)posix_fadvise(descriptor, 0, 0, POSIX_FADV_RANDOM);
#endif
}

/* Starts a read in the background. */
static inline void expect_read(int descriptor, int64_t num_bytes, int64_t offset_bytes) {
#ifdef POSIX_FADV_WILLNEED
    (void)posix_fadvise(descriptor, offset_bytes, num_bytes, POSIX_FADV_WILLNEED);
#endif
}

/* True if all the bytes were in the page cache. A file system that cannot tell gives false. */
static inline int read_if_cached(int descriptor, void *to, int64_t num_bytes, int64_t offset_bytes) {
#ifdef RWF_NOWAIT
    struct iovec part = {to, (size_t)num_bytes};
    return preadv2(descriptor, &part, 1, offset_bytes, RWF_NOWAIT) == num_bytes;
#else
    return 0;
#endif
}

#endif

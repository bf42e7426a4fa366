/* Calls that differ between systems. Most only speed up reading, and do nothing elsewhere. */
#ifndef PIPELINE_DATA_LINUX_IO_H
#define PIPELINE_DATA_LINUX_IO_H

#include <fcntl.h>
#include <stdint.h>
#include <sys/stat.h>
#include <sys/uio.h>
#ifdef __linux__
#include <sys/vfs.h>
#endif

/* Gets a file's size, and the time of its last change. Returns 0, or -1 and sets errno. */
static inline int size_and_time(int descriptor, int64_t *size_bytes, uint64_t *nanoseconds) {
    struct stat status;
    if (fstat(descriptor, &status) != 0) return -1;
#ifdef __APPLE__
    const struct timespec time = status.st_mtimespec;
#else
    const struct timespec time = status.st_mtim;
#endif
    *size_bytes = status.st_size;
    *nanoseconds = (uint64_t)time.tv_sec * 1000000000u + (uint64_t)time.tv_nsec;
    return 0;
}

/* True on tmpfs and ramfs. They have every file in memory, but `read_if_cached` fails on them. */
static inline int is_memory_file_system(int descriptor) {
#ifdef __linux__
    struct statfs system;
    if (fstatfs(descriptor, &system) != 0) return 0;
    return (uint32_t)system.f_type == 0x01021994u || (uint32_t)system.f_type == 0x858458f6u;
#else
    return 0;
#endif
}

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

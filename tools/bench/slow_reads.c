/* Preloaded, it makes the disk behave like a network file system: every positioned read waits
 * DELAY_MICROSECONDS, a read that must not wait is refused, and hints are ignored. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

ssize_t pread(int descriptor, void *to, size_t num_bytes, off_t offset) {
    usleep(DELAY_MICROSECONDS);
    return syscall(SYS_pread64, descriptor, to, num_bytes, offset);
}

ssize_t preadv2(int descriptor, const struct iovec *parts, int count, off_t offset, int flags) {
    if (flags & RWF_NOWAIT) {
        errno = EOPNOTSUPP;
        return -1;
    }
    usleep(DELAY_MICROSECONDS);
    return syscall(SYS_preadv2, descriptor, parts, count, offset, 0, flags);
}

int posix_fadvise(int descriptor, off_t offset, off_t num_bytes, int advice) { return 0; }

/* Python's headers ask for large files, so the extension calls these names. */
extern __typeof__(pread64) pread64 __attribute__((alias("pread")));
extern __typeof__(preadv64v2) preadv64v2 __attribute__((alias("preadv2")));
extern __typeof__(posix_fadvise64) posix_fadvise64 __attribute__((alias("posix_fadvise")));

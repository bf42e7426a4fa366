/* Preloaded into every rank. It makes real reads fail, and has the kernel send real signals. */
#define _GNU_SOURCE
#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

static atomic_int reads, period = 1, failures_left, failure_code, failures;
static timer_t timer;
static int has_timer;

/* Every `every`th read fails, `count` times, with the errno `code`, or for 0 with an end of file. */
void fail_reads(int every, int count, int code) {
    period = every, failure_code = code, failures_left = count;
}

int take_failure_count(void) { return atomic_exchange(&failures, 0); }

static int must_fail(void) {
    if (failures_left <= 0 || ++reads % period || failures_left-- <= 0) return 0;
    failures++;
    return 1;
}

static ssize_t failure(void) { return (errno = failure_code) ? -1 : 0; }

ssize_t pread(int descriptor, void *to, size_t num_bytes, off_t offset) {
    return must_fail() ? failure() : syscall(SYS_pread64, descriptor, to, num_bytes, offset);
}

ssize_t preadv2(int descriptor, const struct iovec *parts, int count, off_t offset, int flags) {
    if (flags & RWF_NOWAIT) { /* while storage stumbles, nothing is in the page cache */
        if (failures_left > 0) return errno = EAGAIN, -1;
    } else if (must_fail()) {
        return failure();
    }
    return syscall(SYS_preadv2, descriptor, parts, count, offset, 0, flags);
}

/* Python's headers ask for large files, so Python and the extension call these names. */
extern __typeof__(pread64) pread64 __attribute__((alias("pread")));
extern __typeof__(preadv64v2) preadv64v2 __attribute__((alias("preadv2")));

/* The signal goes to the main thread, as one from `kill` does. A delay of 0 only cancels. */
void signal_after(int number, int microseconds) {
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = number};
    struct itimerspec delay = {.it_value = {microseconds / 1000000, microseconds % 1000000 * 1000}};
    event._sigev_un._tid = getpid();
    if (has_timer) timer_delete(timer);
    has_timer = microseconds && !timer_create(CLOCK_MONOTONIC, &event, &timer);
    if (has_timer) timer_settime(timer, 0, &delay, NULL);
}

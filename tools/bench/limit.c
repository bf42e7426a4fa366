/* The limit of a loader that reads with pread: the same reads, and zeros in the same outputs. */
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <immintrin.h>

/* Past the cache, which for cold memory is quicker than memset. */
__attribute__((target("avx2"))) static void stream(char *to, int64_t num_bytes, int64_t value) {
    const __m256i values = _mm256_set1_epi64x(value);
    for (int64_t i = 0; i < num_bytes; i += 32) _mm256_stream_si256((__m256i *)(to + i), values);
}
#else
#define stream(to, num_bytes, value) memset(to, value, num_bytes)
#endif

typedef struct {
    int64_t descriptor, offset_bytes;
} Place;

typedef struct {
    const Place *places; /* of the rows still to read */
    int64_t num_rows;    /* of one call */
    char *window;
    int64_t window_bytes;
    int64_t num_fields;
    char *fields[4];
    int64_t row_bytes[4];
    int64_t num_blocks;  /* each field has room for so many calls, which take turns */
    int64_t streams;
    int64_t value;       /* 0 or 1. Some processors write zeros faster than anything else */
    int64_t hints;       /* whether to announce all of a call's reads before the first */
    int64_t num_threads;
    int64_t num_calls;
} Job;

typedef struct {
    const Job *job;
    int64_t first, stop;
    char *window;
    pthread_t thread;
} Share;

/* Returns NULL, or after a short read something else. */
static void *read_rows(void *argument) {
    const Share *share = argument;
    const Job *job = share->job;
    for (int64_t row = share->first; job->hints && row < share->stop; row++) {
        const Place at = job->places[row];
        posix_fadvise(at.descriptor, at.offset_bytes, job->window_bytes, POSIX_FADV_WILLNEED);
    }
    for (int64_t row = share->first; row < share->stop; row++) {
        const Place at = job->places[row];
        if (pread(at.descriptor, share->window, job->window_bytes, at.offset_bytes) != job->window_bytes)
            return argument;
        const int64_t place = job->num_calls % job->num_blocks * job->num_rows + row;
        for (int64_t i = 0; i < job->num_fields; i++) {
            char *to = job->fields[i] + place * job->row_bytes[i];
            if (job->streams) stream(to, job->row_bytes[i], job->value);
            else memset(to, job->value, job->row_bytes[i]);
        }
    }
    return NULL;
}

/* Returns 0, or -1 after a short read. */
int read_batch(Job *job) {
    const int64_t count = job->num_threads, rows = job->num_rows;
    Share shares[count];
    for (int64_t i = 0; i < count; i++) {
        char *window = i == count - 1 ? job->window : malloc(job->window_bytes);
        shares[i] = (Share){job, rows * i / count, rows * (i + 1) / count, window};
        if (i < count - 1) pthread_create(&shares[i].thread, NULL, read_rows, &shares[i]);
    }
    int has_failed = read_rows(&shares[count - 1]) != NULL;
    for (int64_t i = 0; i < count - 1; i++) {
        void *failure;
        pthread_join(shares[i].thread, &failure);
        has_failed |= failure != NULL;
        free(shares[i].window);
    }
    job->places += rows;
    job->num_calls++;
    return -has_failed;
}

int read_batches(Job *job, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        if (read_batch(job)) return -1;
    return 0;
}

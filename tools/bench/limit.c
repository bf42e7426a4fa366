/* The limit of a loader that reads with pread: the same reads, and a memset of the same outputs. */
#include <stdint.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    const int64_t *places; /* a descriptor and an offset in bytes for each row still to read */
    int64_t num_rows;      /* of one call */
    char *window;
    int64_t window_bytes;
    int64_t num_fields;
    char *fields[4];
    int64_t row_bytes[4];
} Job;

/* Returns 0, or -1 after a short read. */
int read_batch(Job *job) {
    for (int64_t row = 0; row < job->num_rows; row++, job->places += 2) {
        if (pread(job->places[0], job->window, job->window_bytes, job->places[1]) != job->window_bytes)
            return -1;
        for (int64_t i = 0; i < job->num_fields; i++)
            memset(job->fields[i] + row * job->row_bytes[i], 0, job->row_bytes[i]);
    }
    return 0;
}

# From the marks that `Assembly` writes to each micro-batch's `cu_seqlens` and counts.

cdef extern from * nogil:
    int count_bits "__builtin_popcountll" (unsigned long long bits)

cdef struct Tally:
    int64_t num_segments
    int64_t longest
    int64_t num_ignored

cdef array NO_BOUNDS = array("i")


cdef inline int64_t count_common_bits(
    const uint8_t* sparse, const uint8_t* other, int64_t num_bytes
) noexcept nogil:
    cdef int64_t i, total = 0
    cdef uint64_t word, other_word
    cdef uint8_t any_bit = 0
    for i in range(num_bytes):  # compilers vectorize this, and windows often have no bit
        any_bit |= sparse[i]
    if not any_bit:
        return 0
    for i in range(num_bytes // 8):
        memcpy(&word, sparse + 8 * i, 8)
        if word:
            memcpy(&other_word, other + 8 * i, 8)
            total += count_bits(word & other_word)
    for i in range(num_bytes // 8 * 8, num_bytes):
        total += count_bits(sparse[i] & other[i])
    return total


@cython.final
@cython.auto_pickle(False)
cdef class StepOutputs:
    """All that a rank gets of one step. It can be filled again and again.

    `assembly` must have marks. Targets are counted only in `columns`, a plane with a bit for each
    position of a row.
    """

    cdef readonly Assembly assembly
    cdef Held columns
    cdef int64_t seq_len, micro_batch_size, num_micros, num_kept
    cdef Tally* tallies
    cdef int32_t* ends  # of each segment, counted from the start of its micro-batch

    def __cinit__(self, Assembly assembly not None, columns, int64_t micro_batch_size):
        cdef int64_t seq_len = assembly.first_row.seq_len
        self.assembly, self.columns = assembly, hold(columns, 1, 1, 0)
        require(assembly.first_row.segment_ends != NULL, "the assembly must have marks")
        require(self.columns.view.shape[0] == plane_bytes(seq_len), "each column must have a bit")
        require(0 < micro_batch_size <= INT32_MAX // seq_len, "a micro-batch must fit in 31 bits")
        require(assembly.num_rows % micro_batch_size == 0, "rows must make whole micro-batches")
        cdef const uint8_t* kept = <const uint8_t*>self.columns.view.buf
        self.num_kept = micro_batch_size * count_common_bits(kept, kept, plane_bytes(seq_len))
        self.seq_len, self.micro_batch_size = seq_len, micro_batch_size
        self.num_micros = assembly.num_rows // micro_batch_size
        self.tallies = <Tally*>calloc(self.num_micros + 1, sizeof(Tally))
        # Every position may end a segment. Memory that is not written to costs nothing.
        self.ends = <int32_t*>malloc((assembly.num_rows * seq_len + 1) * sizeof(int32_t))
        if not self.tallies or not self.ends:
            raise MemoryError()

    def __dealloc__(self):
        free(self.tallies)
        free(self.ends)

    def count(self):
        """For when the assembly is filled by other means than `Steps`."""
        with nogil:
            self.count_segments()

    def bounds(self, int64_t min_segments):
        """It returns a list and an int32 array, each with a part for each micro-batch.

        The list has (targets, segments, length of the longest). The array has 0, the end of every
        segment, and then the last end again, so that all parts are equally long and have room for
        `min_segments`.
        """
        require(0 <= min_segments < INT32_MAX, "min_segments is out of range")
        cdef list facts = []
        cdef Tally tally
        for tally in self.tallies[:self.num_micros]:
            require(tally.num_segments > 0, "it has not been counted")
            facts.append((self.num_kept - tally.num_ignored, tally.num_segments, tally.longest))
            min_segments = max(min_segments, tally.num_segments)
        cdef array bounds = clone(NO_BOUNDS, self.num_micros * (1 + min_segments), False)
        cdef int32_t* to = <int32_t*>bounds.data.as_ints
        cdef const int32_t* ends = self.ends
        cdef int64_t i
        for tally in self.tallies[:self.num_micros]:
            to[0] = 0
            memcpy(to + 1, ends, tally.num_segments * sizeof(int32_t))
            for i in range(tally.num_segments, min_segments):
                to[i + 1] = to[tally.num_segments]
            to += 1 + min_segments
            ends += tally.num_segments
        return facts, bounds

    cdef void count_segments(self) noexcept nogil:
        cdef int64_t micro, row, start, stop, seq_len = self.seq_len
        cdef int64_t num_bytes = plane_bytes(seq_len)
        cdef const uint8_t* marks = self.assembly.first_row.segment_ends
        cdef const uint8_t* columns = <const uint8_t*>self.columns.view.buf
        cdef int32_t* ends = self.ends
        cdef Tally tally
        for micro in range(self.num_micros):
            tally = Tally(0, 0, 0)
            for row in range(self.micro_batch_size):
                tally.num_ignored += count_common_bits(marks + num_bytes, columns, num_bytes)
                start = 0
                while start < seq_len:
                    stop = min(next_bit(marks, start, seq_len) + 1, seq_len)
                    ends[tally.num_segments] = <int32_t>(row * seq_len + stop)
                    tally.num_segments += 1
                    tally.longest = max(tally.longest, stop - start)
                    start = stop
                marks += marks_bytes(seq_len)
            self.tallies[micro] = tally
            ends += tally.num_segments

/* The AVX2 path of assemble.pxi. It is in C because Cython has no per-function targets. */
#ifndef PIPELINE_DATA_ASSEMBLE_H
#define PIPELINE_DATA_ASSEMBLE_H

#include <stdint.h>

#define IGNORED_TARGET (-100)

/* One row's outputs, NULL where unwanted, and the rule that ends its segments. */
typedef struct {
    int64_t *input_ids;
    int64_t *targets;
    int32_t *segment_ids;
    int64_t *position_ids;
    uint8_t *segment_ends; /* the first plane of the row's marks: see marks.pxi */
    int64_t seq_len;
    int64_t delimiter; /* -1: none */
    int lookahead;     /* position i ends a segment if window[i + lookahead] is the delimiter */
    int64_t follower;  /* unless this is -1, window[i + 1] must also be this token */
    int ignore_boundary_targets;
    /* Inputs, or NULL: the planes of the marks that it came with. `ends` replaces the delimiter. */
    const uint8_t *ends;
    const uint8_t *no_target;
    int is_cold; /* the fields are in no cache, and will not be read soon */
} Row;

/* How far a row is assembled, the ids of the next position, and the largest token seen. */
typedef struct {
    int64_t done;
    int32_t segment;
    int32_t position;
    uint32_t largest;
} Progress;

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#include <string.h>

#define BLOCK 32
#define PREFETCH_DISTANCE 64 /* in positions */
#define AVX2_INLINE static inline __attribute__((target("avx2"), always_inline))

/* The index has a bit for each of eight positions, set where a segment ends. The entry has the
 * segment ids (or position ids) of those eight and of the next one, counted from the first.
 * With these tables the loop is as fast for short documents as for long ones. */
static uint8_t SEGMENTS[256][9], POSITIONS[256][9];

static int set_up_avx2(void) {
    for (int ends = 0; ends < 256; ends++) {
        for (int i = 0; i < 8; i++) {
            int is_end = ends >> i & 1;
            SEGMENTS[ends][i + 1] = SEGMENTS[ends][i] + is_end;
            POSITIONS[ends][i + 1] = is_end ? 0 : POSITIONS[ends][i] + 1;
        }
    }
    return __builtin_cpu_supports("avx2");
}

AVX2_INLINE __m256i eight_bytes_as_int32(const uint8_t *bytes) {
    return _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)bytes));
}

AVX2_INLINE __m256i four_tokens_as_int64(const char *tokens, int width) {
    return width == 2 ? _mm256_cvtepu16_epi64(_mm_loadl_epi64((const __m128i *)tokens))
                      : _mm256_cvtepu32_epi64(_mm_loadu_si128((const __m128i *)tokens));
}

/* A streaming store goes past the cache, so the memory's old content is not fetched first. For cold
 * memory that halves the traffic. */
AVX2_INLINE void store(void *to, __m256i values, int streams) {
    if (streams) {
        _mm256_stream_si256((__m256i *)to, values);
    } else {
        _mm256_storeu_si256((__m256i *)to, values);
    }
}

AVX2_INLINE __m256i low_as_int64(__m256i eight) {
    return _mm256_cvtepi32_epi64(_mm256_castsi256_si128(eight));
}

AVX2_INLINE __m256i high_as_int64(__m256i eight) {
    return _mm256_cvtepi32_epi64(_mm256_extracti128_si256(eight, 1));
}

AVX2_INLINE uint32_t largest_of_eight(__m256i eight) {
    uint32_t values[8], largest = 0;
    store(values, eight, 0);
    for (int i = 0; i < 8; i++) largest = values[i] > largest ? values[i] : largest;
    return largest;
}

/* A bit for each position of the block at `done`. */
AVX2_INLINE uint32_t bits_of_block(const uint8_t *plane, int64_t done) {
    uint32_t bits = 0;
    if (plane) memcpy(&bits, plane + done / 8, sizeof(bits));
    return bits;
}

AVX2_INLINE __m256i load(const char *from) { return _mm256_loadu_si256((const __m256i *)from); }

/* A bit for each token of a block that is `wanted`, which must fit in the width. */
AVX2_INLINE uint32_t bits_of_token(const char *tokens, int width, int64_t wanted) {
    __m256i bytes;
    if (width == 2) {
        const __m256i all = _mm256_set1_epi16((int16_t)wanted);
        bytes = _mm256_packs_epi16(_mm256_cmpeq_epi16(load(tokens), all),
                                   _mm256_cmpeq_epi16(load(tokens + 32), all));
        return _mm256_movemask_epi8(_mm256_permute4x64_epi64(bytes, 0xD8));
    }
    __m256i is_equal[4];
    for (int i = 0; i < 4; i++) {
        is_equal[i] = _mm256_cmpeq_epi32(load(tokens + 32 * i), _mm256_set1_epi32((int32_t)wanted));
    }
    bytes = _mm256_packs_epi16(_mm256_packs_epi32(is_equal[0], is_equal[1]),
                               _mm256_packs_epi32(is_equal[2], is_equal[3]));
    /* Packing works within each half of a register, so this puts the bytes in order. */
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    return _mm256_movemask_epi8(_mm256_permutevar8x32_epi32(bytes, order));
}

/* A position that has a bit in `no_target` gets IGNORED_TARGET. */
AVX2_INLINE void widen_block(int64_t *to, const char *tokens, int width, uint32_t no_target,
                             int streams) {
    if (__builtin_expect(!no_target, 1)) {
        for (int i = 0; i < BLOCK; i += 4) {
            store(to + i, four_tokens_as_int64(tokens + i * width, width), streams);
        }
        return;
    }
    const __m256i bits = _mm256_set1_epi64x(no_target), ignored = _mm256_set1_epi64x(IGNORED_TARGET);
    for (int i = 0; i < BLOCK; i += 4) {
        const __m256i own = _mm256_setr_epi64x(1LL << i, 2LL << i, 4LL << i, 8LL << i);
        const __m256i is_masked = _mm256_cmpeq_epi64(_mm256_and_si256(bits, own), own);
        const __m256i targets = four_tokens_as_int64(tokens + i * width, width);
        store(to + i, _mm256_blendv_epi8(targets, ignored, is_masked), streams);
    }
}

/* Processors fetch ahead poorly for stores that alternate between several arrays. A prefetch beyond
 * an array's end is harmless. */
AVX2_INLINE void prefetch_block(const void *field, int64_t position, int item_bytes) {
    const uintptr_t ahead = (uintptr_t)field + (position + PREFETCH_DISTANCE) * item_bytes;
    for (int i = 0; field && i < BLOCK * item_bytes; i += 64) {
        __builtin_prefetch((const void *)(ahead + i), 1);
    }
}

/* Most blocks lie within one segment, and for those little more than the stores is needed. */
AVX2_INLINE void number_inner_block(const Row *row, Progress *at, int streams) {
    const __m256i segment = _mm256_set1_epi32(at->segment);
    const __m256i position = _mm256_set1_epi64x(at->position);
    for (int i = 0; row->segment_ids && i < BLOCK; i += 8) {
        store(row->segment_ids + at->done + i, segment, streams);
    }
    for (int i = 0; row->position_ids && i < BLOCK; i += 4) {
        const __m256i ids = _mm256_add_epi64(position, _mm256_setr_epi64x(i, i + 1, i + 2, i + 3));
        store(row->position_ids + at->done + i, ids, streams);
    }
    at->position += BLOCK;
}

AVX2_INLINE void number_block_with_ends(const Row *row, uint32_t ends, Progress *at, int streams) {
    for (int i = 0; row->segment_ids && i < BLOCK; i += 8) {
        const uint8_t *segments = SEGMENTS[ends >> i & 0xFF];
        const __m256i first = _mm256_set1_epi32(at->segment);
        store(row->segment_ids + at->done + i,
              _mm256_add_epi32(eight_bytes_as_int32(segments), first), streams);
        at->segment += segments[8];
    }
    for (int i = 0; row->position_ids && i < BLOCK; i += 8) {
        const int own = ends >> i & 0xFF;
        const __m256i segments = eight_bytes_as_int32(SEGMENTS[own]);
        const __m256i goes_on = _mm256_cmpeq_epi32(segments, _mm256_setzero_si256());
        const __m256i carried = _mm256_and_si256(goes_on, _mm256_set1_epi32(at->position));
        const __m256i ids = _mm256_add_epi32(eight_bytes_as_int32(POSITIONS[own]), carried);
        store(row->position_ids + at->done + i, low_as_int64(ids), streams);
        store(row->position_ids + at->done + i + 4, high_as_int64(ids), streams);
        at->position = (at->position & -(own == 0)) + POSITIONS[own][8];
    }
}

/* `row` is a copy, so that the compiler need not load it again after each store. */
AVX2_INLINE Progress assemble_blocks(const Row row, const char *window, const int width,
                                     const int streams) {
    const int has_delimiter = !((row.delimiter | (row.follower < 0 ? 0 : row.follower)) >> 8 * width);
    __m256i largest = _mm256_setzero_si256();
    Progress at = {0, 0, 0, 0};
    for (; at.done + BLOCK <= row.seq_len; at.done += BLOCK) {
        const char *inputs = window + at.done * width;
        uint32_t ends = bits_of_block(row.ends, at.done);
        uint32_t no_target = bits_of_block(row.no_target, at.done);
        for (int i = 0; i < BLOCK * width; i += 32) {
            largest = width == 2 ? _mm256_max_epu16(largest, load(inputs + i))
                                 : _mm256_max_epu32(largest, load(inputs + i));
        }
        if (has_delimiter) {
            ends = bits_of_token(inputs + row.lookahead * width, width, row.delimiter);
            if (row.follower >= 0 && ends) ends &= bits_of_token(inputs + width, width, row.follower);
            if (row.ignore_boundary_targets) no_target |= ends;
        }
        if (!streams) {
            prefetch_block(row.input_ids, at.done, 8);
            prefetch_block(row.targets, at.done, 8);
            prefetch_block(row.segment_ids, at.done, 4);
            prefetch_block(row.position_ids, at.done, 8);
        }
        if (row.input_ids) widen_block(row.input_ids + at.done, inputs, width, 0, streams);
        if (row.targets) widen_block(row.targets + at.done, inputs + width, width, no_target, streams);
        if (__builtin_expect(!ends, 1)) {
            number_inner_block(&row, &at, streams);
        } else {
            number_block_with_ends(&row, ends, &at, streams);
        }
        if (row.segment_ends) memcpy(row.segment_ends + at.done / 8, &ends, sizeof(ends));
    }
    if (width == 2) {
        const __m256i low = _mm256_and_si256(largest, _mm256_set1_epi32(0xFFFF));
        largest = _mm256_max_epu32(low, _mm256_srli_epi32(largest, 16));
    }
    at.largest = largest_of_eight(largest);
    return at;
}

/* Assembles all but the last `seq_len % BLOCK` positions. */
__attribute__((target("avx2")))
static Progress assemble_avx2(const Row *row, const void *window, int width) {
    const uintptr_t addresses = (uintptr_t)row->input_ids | (uintptr_t)row->targets
                              | (uintptr_t)row->segment_ids | (uintptr_t)row->position_ids;
    if (row->is_cold && addresses % 64 == 0) { /* streaming pays only for whole cache lines */
        return width == 2 ? assemble_blocks(*row, window, 2, 1) : assemble_blocks(*row, window, 4, 1);
    }
    return width == 2 ? assemble_blocks(*row, window, 2, 0) : assemble_blocks(*row, window, 4, 0);
}

/* After a thread's last row, so that whoever is told of its rows sees the streaming stores. */
static inline void finish_stores(void) { _mm_sfence(); }

#else

static inline void finish_stores(void) {}

static int set_up_avx2(void) { return 0; }

static Progress assemble_avx2(const Row *row, const void *window, int width) {
    return (Progress){0, 0, 0, 0};
}

#endif
#endif

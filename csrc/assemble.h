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
    const uint8_t *no_target; /* an input, or NULL: the second plane of the marks it came with */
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

AVX2_INLINE __m256i eight_tokens_as_int32(const char *tokens, int width) {
    return width == 2 ? _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)tokens))
                      : _mm256_loadu_si256((const __m256i *)tokens);
}

AVX2_INLINE __m256i four_tokens_as_int64(const char *tokens, int width) {
    return width == 2 ? _mm256_cvtepu16_epi64(_mm_loadl_epi64((const __m128i *)tokens))
                      : _mm256_cvtepu32_epi64(_mm_loadu_si128((const __m128i *)tokens));
}

AVX2_INLINE void store(void *to, __m256i values) { _mm256_storeu_si256((__m256i *)to, values); }

AVX2_INLINE void ignore_four(int64_t *targets, __m256i is_end) {
    const __m256i kept = _mm256_loadu_si256((const __m256i *)targets);
    store(targets, _mm256_blendv_epi8(kept, _mm256_set1_epi64x(IGNORED_TARGET), is_end));
}

AVX2_INLINE __m256i low_as_int64(__m256i eight) {
    return _mm256_cvtepi32_epi64(_mm256_castsi256_si128(eight));
}

AVX2_INLINE __m256i high_as_int64(__m256i eight) {
    return _mm256_cvtepi32_epi64(_mm256_extracti128_si256(eight, 1));
}

AVX2_INLINE uint32_t largest_of_eight(__m256i eight) {
    uint32_t values[8], largest = 0;
    store(values, eight);
    for (int i = 0; i < 8; i++) largest = values[i] > largest ? values[i] : largest;
    return largest;
}

AVX2_INLINE void widen_block(int64_t *to, const char *tokens, int width) {
    for (int i = 0; i < BLOCK; i += 4) {
        store(to + i, four_tokens_as_int64(tokens + i * width, width));
    }
}

/* The same, but a position that has a bit in `no_target` gets IGNORED_TARGET. */
AVX2_INLINE void widen_masked_block(int64_t *to, const char *tokens, int width,
                                    const uint8_t *no_target) {
    uint32_t word;
    memcpy(&word, no_target, sizeof(word));
    const __m256i bits = _mm256_set1_epi64x(word), ignored = _mm256_set1_epi64x(IGNORED_TARGET);
    for (int i = 0; i < BLOCK; i += 4) {
        const __m256i own = _mm256_setr_epi64x(1LL << i, 2LL << i, 4LL << i, 8LL << i);
        const __m256i is_masked = _mm256_cmpeq_epi64(_mm256_and_si256(bits, own), own);
        const __m256i targets = four_tokens_as_int64(tokens + i * width, width);
        store(to + i, _mm256_blendv_epi8(targets, ignored, is_masked));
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
AVX2_INLINE void number_inner_block(const Row *row, Progress *at) {
    const __m256i segment = _mm256_set1_epi32(at->segment);
    const __m256i position = _mm256_set1_epi64x(at->position);
    for (int i = 0; row->segment_ids && i < BLOCK; i += 8) {
        store(row->segment_ids + at->done + i, segment);
    }
    for (int i = 0; row->position_ids && i < BLOCK; i += 4) {
        store(row->position_ids + at->done + i,
              _mm256_add_epi64(position, _mm256_setr_epi64x(i, i + 1, i + 2, i + 3)));
    }
    if (row->segment_ends) {
        memset(row->segment_ends + at->done / 8, 0, BLOCK / 8);
    }
    at->position += BLOCK;
}

/* `is_end` has all ones for each position of the block that ends a segment. */
AVX2_INLINE void number_block_with_ends(const Row *row, const __m256i *is_end, Progress *at) {
    int ends[BLOCK / 8];
    for (int i = 0; i < BLOCK / 8; i++) {
        ends[i] = _mm256_movemask_ps(_mm256_castsi256_ps(is_end[i]));
    }
    for (int i = 0; row->targets && row->ignore_boundary_targets && i < BLOCK / 8; i++) {
        ignore_four(row->targets + at->done + 8 * i, low_as_int64(is_end[i]));
        ignore_four(row->targets + at->done + 8 * i + 4, high_as_int64(is_end[i]));
    }
    for (int i = 0; row->segment_ids && i < BLOCK / 8; i++) {
        const __m256i segments = eight_bytes_as_int32(SEGMENTS[ends[i]]);
        store(row->segment_ids + at->done + 8 * i,
              _mm256_add_epi32(segments, _mm256_set1_epi32(at->segment)));
        at->segment += SEGMENTS[ends[i]][8];
    }
    for (int i = 0; row->position_ids && i < BLOCK / 8; i++) {
        const __m256i segments = eight_bytes_as_int32(SEGMENTS[ends[i]]);
        const __m256i goes_on = _mm256_cmpeq_epi32(segments, _mm256_setzero_si256());
        const __m256i carried = _mm256_and_si256(goes_on, _mm256_set1_epi32(at->position));
        const __m256i ids = _mm256_add_epi32(eight_bytes_as_int32(POSITIONS[ends[i]]), carried);
        store(row->position_ids + at->done + 8 * i, low_as_int64(ids));
        store(row->position_ids + at->done + 8 * i + 4, high_as_int64(ids));
        at->position = (at->position & -(ends[i] == 0)) + POSITIONS[ends[i]][8];
    }
    for (int i = 0; row->segment_ends && i < BLOCK / 8; i++) {
        row->segment_ends[at->done / 8 + i] = (uint8_t)ends[i];
    }
}

/* `row` is a copy, so that the compiler need not load it again after each store. */
AVX2_INLINE Progress assemble_blocks(const Row row, const char *window, const int width) {
    const __m256i delimiter = _mm256_set1_epi32((int32_t)row.delimiter);
    const __m256i has_delimiter = _mm256_set1_epi32(row.delimiter >= 0 ? -1 : 0);
    __m256i largest = _mm256_setzero_si256();
    Progress at = {0, 0, 0, 0};
    for (; at.done + BLOCK <= row.seq_len; at.done += BLOCK) {
        const char *inputs = window + at.done * width, *marks = inputs + row.lookahead * width;
        __m256i is_end[BLOCK / 8], any_end = _mm256_setzero_si256();
        for (int i = 0; i < BLOCK / 8; i++) {
            const __m256i tokens = eight_tokens_as_int32(marks + 8 * i * width, width);
            is_end[i] = _mm256_cmpeq_epi32(tokens, delimiter);
            any_end = _mm256_or_si256(any_end, is_end[i]);
            largest = _mm256_max_epu32(largest, tokens);
        }
        prefetch_block(row.input_ids, at.done, 8);
        prefetch_block(row.targets, at.done, 8);
        prefetch_block(row.segment_ids, at.done, 4);
        prefetch_block(row.position_ids, at.done, 8);
        if (row.input_ids) {
            widen_block(row.input_ids + at.done, inputs, width);
        }
        if (row.targets && row.no_target) {
            const uint8_t *no_target = row.no_target + at.done / 8;
            widen_masked_block(row.targets + at.done, inputs + width, width, no_target);
        } else if (row.targets) {
            widen_block(row.targets + at.done, inputs + width, width);
        }
        if (_mm256_testz_si256(any_end, has_delimiter)) {
            number_inner_block(&row, &at);
        } else {
            for (int i = 0; row.follower >= 0 && i < BLOCK / 8; i++) {
                const __m256i next = eight_tokens_as_int32(inputs + (8 * i + 1) * width, width);
                const __m256i follower = _mm256_set1_epi32((int32_t)row.follower);
                is_end[i] = _mm256_and_si256(is_end[i], _mm256_cmpeq_epi32(next, follower));
            }
            number_block_with_ends(&row, is_end, &at);
        }
    }
    at.largest = largest_of_eight(largest);
    return at;
}

/* Assembles all but the last `seq_len % BLOCK` positions. */
__attribute__((target("avx2")))
static Progress assemble_avx2(const Row *row, const void *window, int width) {
    return width == 2 ? assemble_blocks(*row, window, 2) : assemble_blocks(*row, window, 4);
}

#else

static int set_up_avx2(void) { return 0; }

static Progress assemble_avx2(const Row *row, const void *window, int width) {
    return (Progress){0, 0, 0, 0};
}

#endif
#endif

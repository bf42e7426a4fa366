/* The AVX-512 path of assemble.pxi. It takes 16 positions at a time. Whether each ends a segment or
 * has no target is a bit in a mask register, so a row's marks are applied on the way. */
#ifndef PIPELINE_DATA_ASSEMBLE_AVX512_H
#define PIPELINE_DATA_ASSEMBLE_AVX512_H

#include "assemble.h"

#if defined(__x86_64__) && (__GNUC__ >= 8 || __clang_major__ >= 8)

#define AVX512 __attribute__((target("avx512f,avx512bw,avx512cd,avx512vl,popcnt,lzcnt")))
#define AVX512_INLINE static inline __attribute__((always_inline)) AVX512

static int has_avx512(void) {
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512cd")
        && __builtin_cpu_supports("avx512vl");
}

/* In all that follows, `live` has a bit for each of the 16 positions that is still in the row. */

AVX512_INLINE __m512i load_sixteen(const char *tokens, int width, __mmask16 live) {
    return width == 2 ? _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(live, tokens))
                      : _mm512_maskz_loadu_epi32(live, tokens);
}

AVX512_INLINE __m512i load_eight(const char *tokens, int width, __mmask8 live) {
    return width == 2 ? _mm512_cvtepu16_epi64(_mm_maskz_loadu_epi16(live, tokens))
                      : _mm512_cvtepu32_epi64(_mm256_maskz_loadu_epi32(live, tokens));
}

AVX512_INLINE void widen_sixteen(
    int64_t *to, const char *tokens, int width, __mmask16 ignored, __mmask16 live
) {
    const __m512i no_target = _mm512_set1_epi64(IGNORED_TARGET);
    for (int i = 0; i < 16; i += 8) {
        const __m512i ids = load_eight(tokens + i * width, width, live >> i);
        const __m512i kept = _mm512_mask_mov_epi64(ids, ignored >> i, no_target);
        _mm512_mask_storeu_epi64(to + i, live >> i, kept);
    }
}

AVX512_INLINE __mmask16 load_bits(const uint8_t *plane, int64_t position, __mmask16 live) {
    uint16_t bits = 0;
    memcpy(&bits, plane + position / 8, live >> 8 ? 2 : 1);
    return bits & live;
}

AVX512_INLINE void store_bits(uint8_t *plane, int64_t position, uint16_t bits, __mmask16 live) {
    memcpy(plane + position / 8, &bits, live >> 8 ? 2 : 1);
}

AVX512_INLINE void number_segments(const Row *row, uint32_t ends, Progress *at, __mmask16 live) {
    uint64_t low, high;
    memcpy(&low, SEGMENTS[ends & 255], 8);
    memcpy(&high, SEGMENTS[ends >> 8], 8);
    high += SEGMENTS[ends & 255][8] * 0x0101010101010101u; /* added to each of the eight bytes */
    const __m512i counts = _mm512_cvtepu8_epi32(_mm_set_epi64x(high, low));
    const __m512i ids = _mm512_add_epi32(counts, _mm512_set1_epi32(at->segment));
    _mm512_mask_storeu_epi32(row->segment_ids + at->done, live, ids);
    at->segment += _mm_popcnt_u32(ends);
}

/* A position's segment starts after the highest of the ends before it. */
AVX512_INLINE void number_positions(const Row *row, uint32_t ends, Progress *at, __mmask16 live) {
    const __m512i lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    const __m512i from_here_on = _mm512_sllv_epi32(_mm512_set1_epi32(-1), lanes);
    const __m512i earlier_ends = _mm512_andnot_si512(from_here_on, _mm512_set1_epi32(ends));
    const __m512i start = _mm512_mask_sub_epi32(
        _mm512_set1_epi32(-at->position), _mm512_test_epi32_mask(earlier_ends, earlier_ends),
        _mm512_set1_epi32(32), _mm512_lzcnt_epi32(earlier_ends));
    const __m512i ids = _mm512_sub_epi32(lanes, start);
    const __m256i low = _mm512_castsi512_si256(ids), high = _mm512_extracti64x4_epi64(ids, 1);
    int64_t *to = row->position_ids + at->done;
    _mm512_mask_storeu_epi64(to, live, _mm512_cvtepu32_epi64(low));
    _mm512_mask_storeu_epi64(to + 8, live >> 8, _mm512_cvtepu32_epi64(high));
    at->position = (int32_t)(ends ? _lzcnt_u32(ends) - 16 : (uint32_t)at->position + 16);
}

AVX512_INLINE __mmask16 is_token(__mmask16 among, __m512i tokens, int64_t wanted) {
    return _mm512_mask_cmpeq_epi32_mask(among, tokens, _mm512_set1_epi32((int32_t)wanted));
}

/* Returns the 16 tokens after the inputs. */
AVX512_INLINE __m512i assemble_sixteen(
    const Row *row, const char *window, int width, const uint8_t *marks, Progress *at,
    __mmask16 live
) {
    const int64_t plane = (row->seq_len + 7) / 8;
    const char *inputs = window + at->done * width;
    const __m512i next = load_sixteen(inputs + width, width, live);
    __mmask16 ends = 0, ignored = marks ? load_bits(marks + plane, at->done, live) : 0;
    if (marks && marks[2 * plane]) {
        ends = load_bits(marks, at->done, live);
    } else if (row->delimiter >= 0) {
        const __m512i tokens = row->lookahead ? next : load_sixteen(inputs, width, live);
        ends = is_token(live, tokens, row->delimiter);
        if (row->follower >= 0) ends = is_token(ends, next, row->follower);
        ignored |= row->ignore_boundary_targets ? ends : 0;
    }
    if (row->input_ids) widen_sixteen(row->input_ids + at->done, inputs, width, 0, live);
    if (row->targets) widen_sixteen(row->targets + at->done, inputs + width, width, ignored, live);
    if (row->segment_ids) number_segments(row, ends, at, live);
    if (row->position_ids) number_positions(row, ends, at, live);
    if (row->segment_ends) {
        store_bits(row->segment_ends, at->done, ends, live);
        store_bits(row->segment_ends + plane, at->done, ignored, live);
    }
    return next;
}

/* `row` is a copy, so that the compiler need not load it again after each store. */
AVX512_INLINE uint32_t assemble_all(
    const Row row, const char *window, int width, const uint8_t *marks
) {
    __m512i largest = load_sixteen(window, width, 1);
    Progress at = {0, 0, 0, 0};
    for (; at.done + 16 <= row.seq_len; at.done += 16) {
        const __m512i tokens = assemble_sixteen(&row, window, width, marks, &at, 0xFFFF);
        largest = _mm512_max_epu32(largest, tokens);
    }
    if (at.done < row.seq_len) {
        const __mmask16 live = (1 << (row.seq_len - at.done)) - 1;
        const __m512i tokens = assemble_sixteen(&row, window, width, marks, &at, live);
        largest = _mm512_max_epu32(largest, tokens);
    }
    if (row.segment_ends) row.segment_ends[(row.seq_len + 7) / 8 * 2] = 1;
    return _mm512_reduce_max_epu32(largest);
}

/* Assembles a whole row and writes its complete marks. Returns its largest token. */
AVX512 static uint32_t assemble_avx512(
    const Row *row, const void *window, int width, const uint8_t *marks
) {
    if (width == 2)
        return marks ? assemble_all(*row, window, 2, marks) : assemble_all(*row, window, 2, NULL);
    return marks ? assemble_all(*row, window, 4, marks) : assemble_all(*row, window, 4, NULL);
}

#else

static int has_avx512(void) { return 0; }

static uint32_t assemble_avx512(
    const Row *row, const void *window, int width, const uint8_t *marks
) {
    return 0;
}

#endif
#endif

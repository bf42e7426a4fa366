/* The AVX-512 path of assemble.pxi. It takes 16 positions at a time, and whether each ends a segment
 * or has no target is a bit in a mask register. So it needs no branch, and applies marks on the way. */
#ifndef PIPELINE_DATA_ASSEMBLE_AVX512_H
#define PIPELINE_DATA_ASSEMBLE_AVX512_H

#include "assemble.h"

#if defined(__x86_64__) && (__GNUC__ >= 8 || __clang_major__ >= 8)

#define AVX512 __attribute__((target("avx512f,avx512bw,avx512cd,avx512vl,avx512vpopcntdq,popcnt,lzcnt")))
#define AVX512_INLINE static inline __attribute__((always_inline)) AVX512

/* Processors without the last of these slow their clock when they run AVX-512. */
static int has_avx512(void) {
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512cd")
        && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vpopcntdq");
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
    for (int i = 0; i < 16; i += 8) {
        const __m512i ids = load_eight(tokens + i * width, width, live >> i);
        const __m512i kept = _mm512_mask_mov_epi64(ids, ignored >> i, _mm512_set1_epi64(IGNORED_TARGET));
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

AVX512_INLINE void number_sixteen(const Row *row, uint32_t ends, Progress *at, __mmask16 live) {
    const __m512i lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    const __m512i lower_bits = _mm512_sub_epi32(_mm512_sllv_epi32(_mm512_set1_epi32(1), lanes), _mm512_set1_epi32(1));
    const __m512i earlier_ends = _mm512_and_si512(_mm512_set1_epi32(ends), lower_bits);
    if (row->segment_ids) {
        const __m512i ids = _mm512_add_epi32(_mm512_popcnt_epi32(earlier_ends), _mm512_set1_epi32(at->segment));
        _mm512_mask_storeu_epi32(row->segment_ids + at->done, live, ids);
        at->segment += _mm_popcnt_u32(ends);
    }
    if (row->position_ids) { /* a segment starts after the highest of the earlier ends */
        const __mmask16 has_ended = _mm512_test_epi32_mask(earlier_ends, earlier_ends);
        const __m512i start = _mm512_mask_sub_epi32(
            _mm512_set1_epi32(-at->position), has_ended, _mm512_set1_epi32(32), _mm512_lzcnt_epi32(earlier_ends));
        const __m512i ids = _mm512_sub_epi32(lanes, start);
        int64_t *to = row->position_ids + at->done;
        _mm512_mask_storeu_epi64(to, live, _mm512_cvtepu32_epi64(_mm512_castsi512_si256(ids)));
        _mm512_mask_storeu_epi64(to + 8, live >> 8, _mm512_cvtepu32_epi64(_mm512_extracti64x4_epi64(ids, 1)));
        at->position = (int32_t)(ends ? _lzcnt_u32(ends) - 16 : (uint32_t)at->position + 16);
    }
}

/* Returns the 16 tokens after the inputs. */
AVX512_INLINE __m512i assemble_sixteen(
    const Row *row, const char *window, int width, const uint8_t *marks, Progress *at, __mmask16 live
) {
    const int64_t plane = (row->seq_len + 7) / 8;
    const char *inputs = window + at->done * width;
    const __m512i next = load_sixteen(inputs + width, width, live);
    __mmask16 ends = 0, ignored = marks ? load_bits(marks + plane, at->done, live) : 0;
    if (marks && marks[2 * plane]) {
        ends = load_bits(marks, at->done, live);
    } else if (row->delimiter >= 0) {
        const __m512i tokens = row->lookahead ? next : load_sixteen(inputs, width, live);
        ends = _mm512_mask_cmpeq_epi32_mask(live, tokens, _mm512_set1_epi32((int32_t)row->delimiter));
        if (row->follower >= 0)
            ends = _mm512_mask_cmpeq_epi32_mask(ends, next, _mm512_set1_epi32((int32_t)row->follower));
        ignored |= row->ignore_boundary_targets ? ends : 0;
    }
    if (row->input_ids) widen_sixteen(row->input_ids + at->done, inputs, width, 0, live);
    if (row->targets) widen_sixteen(row->targets + at->done, inputs + width, width, ignored, live);
    number_sixteen(row, ends, at, live);
    if (row->segment_ends) {
        store_bits(row->segment_ends, at->done, ends, live);
        store_bits(row->segment_ends + plane, at->done, ignored, live);
    }
    return next;
}

/* `row` is a copy, so that the compiler need not load it again after each store. */
AVX512_INLINE uint32_t assemble_all(const Row row, const char *window, int width, const uint8_t *marks) {
    __m512i largest = load_sixteen(window, width, 1);
    Progress at = {0, 0, 0, 0};
    for (; at.done + 16 <= row.seq_len; at.done += 16)
        largest = _mm512_max_epu32(largest, assemble_sixteen(&row, window, width, marks, &at, 0xFFFF));
    if (at.done < row.seq_len) {
        const __mmask16 live = (1 << (row.seq_len - at.done)) - 1;
        largest = _mm512_max_epu32(largest, assemble_sixteen(&row, window, width, marks, &at, live));
    }
    if (row.segment_ends) row.segment_ends[(row.seq_len + 7) / 8 * 2] = 1;
    return _mm512_reduce_max_epu32(largest);
}

/* Assembles a whole row and writes its complete marks. Returns its largest token. */
AVX512 static uint32_t assemble_avx512(const Row *row, const void *window, int width, const uint8_t *marks) {
    if (marks) return width == 2 ? assemble_all(*row, window, 2, marks) : assemble_all(*row, window, 4, marks);
    return width == 2 ? assemble_all(*row, window, 2, NULL) : assemble_all(*row, window, 4, NULL);
}

#else

static int has_avx512(void) { return 0; }

static uint32_t assemble_avx512(const Row *row, const void *window, int width, const uint8_t *marks) {
    return 0;
}

#endif
#endif

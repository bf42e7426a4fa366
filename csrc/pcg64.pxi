# NumPy 2's `permutation` and weighted `choice`, computed from the raw PCG64 stream: NumPy promises
# to keep that stream, but not those methods.

cdef uint128_t MULTIPLIER = <uint128_t>0x2360ED051FC65DA4ULL << 64 | 0x4385DF649FCCF645ULL


cdef struct Pcg64:
    uint128_t state
    uint128_t increment


cdef Pcg64 pcg64_from(const uint64_t[::1] words) except *:
    cdef Pcg64 generator
    require(words.shape[0] == 4, "a generator is its state and its increment, high words first")
    require(words[3] & 1, "the increment must be odd")  # else the stream may stand still
    generator.state = <uint128_t>words[0] << 64 | words[1]
    generator.increment = <uint128_t>words[2] << 64 | words[3]
    return generator


cdef inline uint64_t next_raw(Pcg64* generator) noexcept nogil:
    generator.state = generator.state * MULTIPLIER + generator.increment
    cdef uint64_t folded = <uint64_t>(generator.state >> 64) ^ <uint64_t>generator.state
    cdef unsigned int turn = <unsigned int>(generator.state >> 122)
    return folded >> turn | folded << (-turn & 63)


cdef void jump(Pcg64* generator, uint64_t distance) noexcept nogil:
    cdef uint128_t multiplier = MULTIPLIER
    cdef uint128_t increment = generator.increment
    while distance:
        if distance & 1:
            generator.state = generator.state * multiplier + increment
        increment *= multiplier + 1
        multiplier *= multiplier
        distance >>= 1


def pcg64_permutation(const uint64_t[::1] words not None, int32_t[::1] table not None):
    """Fill `table` with a Fisher-Yates shuffle of its indices."""
    cdef Pcg64 generator = pcg64_from(words)
    cdef int64_t i, partner, mask = INT32_MAX
    cdef uint64_t halves = 0
    cdef bint has_half = False
    cdef bint accepted
    require(table.shape[0] - 1 <= INT32_MAX, "a table has at most 2**31 entries")
    with nogil:
        for i in range(table.shape[0]):
            table[i] = <int32_t>i
        i = table.shape[0] - 1
        while i > 0:
            while mask >> 1 >= i:
                mask >>= 1
            halves = halves >> 32 if has_half else next_raw(&generator)
            has_half = not has_half
            partner = halves & mask
            # A rejected partner swaps entry i with itself: no branch for the processor to miss.
            accepted = partner <= i
            partner = partner if accepted else i
            table[i], table[partner] = table[partner], table[i]
            i -= accepted


cdef inline Py_ssize_t next_choice(
    Pcg64* generator, const double* cumulative, Py_ssize_t num_choices
) noexcept nogil:
    cdef double uniform = <int64_t>(next_raw(generator) >> 11) / 9007199254740992.0
    cdef Py_ssize_t half, choice = 0
    while num_choices > 1:
        half = num_choices // 2
        choice += half * (cumulative[choice + half - 1] <= uniform)
        num_choices -= half
    return choice


def pcg64_draws(
    const uint64_t[::1] words not None,
    const double[::1] cumulative not None,
    uint64_t first_draw,
    int64_t[::1] counts not None,
    int32_t[::1] choices not None,
    int64_t[::1] earlier not None,
):
    """Make the weighted draws from `first_draw` on, and bring each choice's `counts` up to date.

    `earlier[i]` is the count of `choices[i]` before that draw.
    """
    cdef Pcg64 generator = pcg64_from(words)
    cdef Py_ssize_t i, choice
    require(0 < cumulative.shape[0] <= INT32_MAX, "there must be 1 to 2**31 - 1 choices")
    require(counts.shape[0] == cumulative.shape[0], "there must be a count for each choice")
    require(choices.shape[0] == earlier.shape[0], "the outputs must be equally long")
    with nogil:
        jump(&generator, first_draw)
        for i in range(choices.shape[0]):
            choice = next_choice(&generator, &cumulative[0], cumulative.shape[0])
            choices[i] = <int32_t>choice
            earlier[i] = counts[choice]
            counts[choice] += 1

# The keyed permutation: a Feistel network with cycle walking. docs/order.md specifies it.

cdef enum:
    ROUNDS = 12
    LANES = 64  # indices that go through the network side by side
    MIN_BITS = 8  # narrower networks reach the orders of a few items unevenly

cdef uint64_t GAMMA = 0x9E3779B97F4A7C15ULL


cdef struct Feistel:
    uint64_t size
    int low_bits
    uint64_t low_mask
    uint64_t high_mask
    uint64_t round_keys[ROUNDS]


cdef inline uint64_t mix(uint64_t x) noexcept nogil:
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL
    return x ^ (x >> 31)


cpdef inline uint64_t extend_key(uint64_t key, uint64_t word) noexcept nogil:
    """The key of a tuple, from the key of all but its last part and the word of that part."""
    return mix(mix(key + GAMMA) ^ word)


cdef inline void set_up_feistel(Feistel* network, uint64_t size, uint64_t key) noexcept nogil:
    cdef int i, bits = MIN_BITS
    while (size - 1) >> bits:
        bits += 1
    network.size = size
    network.low_bits = bits // 2
    network.low_mask = (1ULL << network.low_bits) - 1
    network.high_mask = (1ULL << (bits - network.low_bits)) - 1
    for i in range(ROUNDS):
        network.round_keys[i] = mix(key + (i + 1) * GAMMA)


cdef inline uint64_t permuted(const Feistel* network, uint64_t index) noexcept nogil:
    """The walk ends because `index` is below the size, and its cycle comes back to it."""
    cdef uint64_t high = index >> network.low_bits
    cdef uint64_t low = index & network.low_mask
    cdef int i
    while True:
        for i in range(0, ROUNDS, 2):
            high = (high + mix(network.round_keys[i] ^ low)) & network.high_mask
            low = (low + mix(network.round_keys[i + 1] ^ high)) & network.low_mask
        index = high << network.low_bits | low
        if index < network.size:
            return index


cdef inline uint64_t unpermuted(const Feistel* network, uint64_t index) noexcept nogil:
    """The reverse of `permuted`: it runs the rounds backwards."""
    cdef uint64_t high = index >> network.low_bits
    cdef uint64_t low = index & network.low_mask
    cdef int i
    while True:
        for i in range(ROUNDS - 2, -1, -2):
            low = (low - mix(network.round_keys[i + 1] ^ high)) & network.low_mask
            high = (high - mix(network.round_keys[i] ^ low)) & network.high_mask
        index = high << network.low_bits | low
        if index < network.size:
            return index


cdef void permute_lanes(const Feistel* network, int count, int64_t* to) noexcept nogil:
    """`permuted` of up to `LANES` indices, in place. No round waits for the one before."""
    cdef uint64_t highs[LANES]
    cdef uint64_t lows[LANES]
    cdef int places[LANES]
    cdef uint64_t index, key, next_key
    cdef int i, lane, left
    for lane in range(count):
        places[lane] = lane
        highs[lane], lows[lane] = to[lane] >> network.low_bits, to[lane] & network.low_mask
    while count:
        for i in range(0, ROUNDS, 2):
            key, next_key = network.round_keys[i], network.round_keys[i + 1]
            for lane in range(count):
                highs[lane] = (highs[lane] + mix(key ^ lows[lane])) & network.high_mask
                lows[lane] = (lows[lane] + mix(next_key ^ highs[lane])) & network.low_mask
        left = 0
        for lane in range(count):  # those that are out of range walk on
            index = to[places[lane]] = highs[lane] << network.low_bits | lows[lane]
            places[left], highs[left], lows[left] = places[lane], highs[lane], lows[lane]
            left += index >= network.size
        count = left


cdef inline void permute_run(
    const Feistel* network, int64_t first, int count, int64_t* to
) noexcept nogil:
    """The same for the indices from `first` on."""
    cdef int lane
    for lane in range(count):
        to[lane] = first + lane
    permute_lanes(network, count, to)


def index_of(int64_t size, uint64_t key, int64_t entry):
    """Where `entry` stands in the permutation of `size` items under `key`."""
    cdef Feistel network
    require(0 <= entry < size, "the entry is out of range")
    set_up_feistel(&network, size, key)
    return unpermuted(&network, entry)


def permute(int64_t size, uint64_t key, int64_t[::1] indices not None):
    """Replace each of `indices` with that entry of the permutation of `size` items under `key`."""
    cdef Feistel network
    cdef Py_ssize_t i
    cdef int64_t index
    require(size >= 0, "size must not be negative")
    with nogil:
        set_up_feistel(&network, max(size, 1), key)
        for i in range(indices.shape[0]):
            index = indices[i]
            if not 0 <= index < size:
                with gil:
                    raise IndexError(f"index {index} is out of range for {size:,} items")
            indices[i] = permuted(&network, index)

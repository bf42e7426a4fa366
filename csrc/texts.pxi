# Finding texts in tokens, however they were tokenized. cli/find/texts.py explains the method.

cdef struct Strings:  # string `i` is the bytes from `starts[i]` up to `starts[i + 1]`
    const uint8_t* data
    const int64_t* starts
    int64_t count

cdef struct Lead:  # a token that may be a part of a text
    int64_t token
    int64_t text
    int64_t position  # the byte of the text at which the token starts, which may be negative

ctypedef fused TokenId:
    uint16_t
    uint32_t


cdef Strings as_strings(bytes data, Held held) except *:
    cdef Bounds starts = as_bounds(held)
    require(starts.values[starts.count - 1] <= len(data), "a string is beyond its bytes")
    return Strings(<const uint8_t*><const char*>data, starts.values, starts.count - 1)


@cython.final
@cython.auto_pickle(False)
cdef class TextFinder:
    """`leads` has a `Lead` in each row, by rising token. It copies all arrays."""

    cdef list kept
    cdef Strings tokens, texts
    cdef const Lead* leads
    cdef int64_t* first_leads  # of each token
    cdef uint8_t* is_lead  # for each token, and at least for each of 16 bits

    def __cinit__(
        self,
        bytes token_bytes not None,
        token_starts,
        bytes text_bytes not None,
        text_starts,
        leads,
    ):
        hold_numbers(token_starts), hold_numbers(text_starts), hold_table(leads, 3)
        cdef Held of_tokens = hold_numbers(token_starts.copy()), held = hold_table(leads.copy(), 3)
        cdef Held of_texts = hold_numbers(text_starts.copy())
        self.kept = [token_bytes, text_bytes, of_tokens, of_texts, held]
        self.tokens = as_strings(token_bytes, of_tokens)
        self.texts, self.leads = as_strings(text_bytes, of_texts), <const Lead*>held.view.buf
        self.first_leads = <int64_t*>calloc(self.tokens.count + 1, sizeof(int64_t))
        self.is_lead = <uint8_t*>calloc(max(self.tokens.count + 1, 1 << 16), 1)
        if not (self.first_leads and self.is_lead):
            raise MemoryError()
        cdef int64_t i, previous = 0
        cdef Lead lead
        for i in range(held.view.shape[0]):
            lead = self.leads[i]
            require(previous <= lead.token < self.tokens.count, "a lead's token is out of order")
            require(0 <= lead.text < self.texts.count, "a lead's text is out of range")
            require(
                -length_of(self.tokens, lead.token) < lead.position
                and lead.position < length_of(self.texts, lead.text),
                "a lead does not overlap its text",
            )
            self.is_lead[lead.token], previous = True, lead.token
            self.first_leads[lead.token + 1] += 1
        for i in range(self.tokens.count):
            self.first_leads[i + 1] += self.first_leads[i]

    def __dealloc__(self):
        free(self.first_leads)
        free(self.is_lead)

    def find(self, const TokenId[::1] ids not None):
        """Triples, end to end: a text, the first token that it is in, and their number."""
        cdef Found found = Found(Buffer(NULL, 0), 0)
        cdef const uint8_t* is_lead = self.is_lead
        cdef const TokenId* at = &ids[0] if ids.shape[0] else NULL
        cdef int64_t i = 0, j, number, count = ids.shape[0]
        cdef Lead lead
        cdef uint32_t unknown = UINT32_MAX if TokenId is uint16_t else self.tokens.count
        cdef uint8_t any_lead
        cdef bint has_succeeded = True
        cdef Placed match
        with nogil:
            while i < count:
                while i + 8 <= count:  # the usual case, without a branch for each token
                    any_lead = 0
                    for j in range(8):
                        any_lead |= is_lead[min(<uint32_t>at[i + j], unknown)]
                    if any_lead:
                        break
                    i += 8
                for j in range(i, min(i + 8, count)):
                    if is_lead[min(<uint32_t>at[j], unknown)]:
                        for number in range(self.first_leads[at[j]], self.first_leads[at[j] + 1]):
                            lead = self.leads[number]
                            if follow(self.tokens, self.texts, lead, at, j, count, &match):
                                has_succeeded &= collect(&found, match)
                i += 8
        return as_triples(&found, has_succeeded)


cdef inline int64_t length_of(Strings strings, int64_t i) noexcept nogil:
    return strings.starts[i + 1] - strings.starts[i] if i < strings.count else 0


cdef bint follow(
    Strings tokens,
    Strings texts,
    Lead lead,
    const TokenId* ids,
    int64_t at,
    int64_t count,
    Placed* match,
) noexcept nogil:
    """Whether the tokens on both sides of `ids[at]` spell the rest of the text."""
    cdef const uint8_t* text = texts.data + texts.starts[lead.text]
    cdef int64_t size, first = at, last = at, start = lead.position
    cdef int64_t stop = start + length_of(tokens, lead.token), end = length_of(texts, lead.text)
    while stop < end:
        last += 1
        size = min(end - stop, length_of(tokens, ids[last])) if last < count else 0
        if not size or memcmp(tokens.data + tokens.starts[ids[last]], text + stop, size):
            return False
        stop += size
    while start > 0:
        first -= 1
        size = min(start, length_of(tokens, ids[first])) if first >= 0 else 0
        start -= size
        if not size:
            return False
        if memcmp(tokens.data + tokens.starts[ids[first] + 1] - size, text + start, size):
            return False
    match[0] = Placed(lead.text, first, last + 1 - first)
    return True

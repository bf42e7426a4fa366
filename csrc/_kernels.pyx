"""The kernels of pipeline_data.

They form one extension, because a cimport across extensions breaks when the package is vendored.
Every `def` checks its arguments and then runs `noexcept nogil` loops. The caller owns all outputs
that are larger than a few numbers a row.
"""

cimport cython
from libc.stdint cimport (
    INT32_MAX,
    INT64_MAX,
    UINT32_MAX,
    int32_t,
    int64_t,
    uint8_t,
    uint16_t,
    uint32_t,
    uint64_t,
)
from libc.stdlib cimport calloc, free, malloc, realloc
from libc.string cimport memcmp, memcpy, memset


cdef extern from *:
    # Cython needs only to know that this is an unsigned integer; the C compiler knows its width.
    ctypedef unsigned long long uint128_t "unsigned __int128"
    const char* PIPELINE_DATA_SOURCE_DIGEST

SOURCE_DIGEST = PIPELINE_DATA_SOURCE_DIGEST.decode()


cdef inline int require(bint condition, str rule) except -1:
    if not condition:
        raise ValueError(rule)
    return 0


include "arrays.pxi"
include "permutation.pxi"
include "mixture.pxi"
include "schedule.pxi"
include "deal.pxi"
include "pcg64.pxi"
include "marks.pxi"
include "assemble.pxi"
include "segments.pxi"
include "descriptors.pxi"
include "files.pxi"
include "threads.pxi"
include "convert.pxi"
include "masks.pxi"
include "read.pxi"
include "reader.pxi"
include "document_ends.pxi"
include "packing.pxi"
include "one_row.pxi"
include "search.pxi"
include "windows.pxi"
include "packed_rows.pxi"
include "passes.pxi"
include "texts.pxi"
include "transforms.pxi"
include "editor.pxi"
include "edits.pxi"
include "steps.pxi"

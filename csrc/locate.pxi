# From the rows of a step to (source, file, offset, pass), in one call. docs/order.md specifies it.
#
# Windows are numbered through all sources, file after file.

from cpython.array cimport array, clone
from cpython.sequence cimport PySequence_GetItem


cdef array NO_NUMBERS = array("q")

cdef struct SourceEntry:
    uint64_t key
    int64_t first_window
    int64_t num_windows

cdef struct FileEntry:
    int64_t first_window
    int64_t first_token


cdef inline Py_ssize_t file_of(
    const FileEntry* files, Py_ssize_t num_files, int64_t window
) noexcept nogil:
    """The last file that starts at or before `window`, which passes over those with no window."""
    cdef Py_ssize_t half, file = 0
    while num_files > 1:
        half = num_files // 2
        file += half if files[file + half].first_window <= window else 0
        num_files -= half
    return file


def locate(
    sources,
    files,
    int64_t seq_len,
    uint64_t rows_key,
    tree,
    carried,
    int64_t first_sample,
    int64_t num_samples,
    rows,
):
    """Four arrays for the sequence `rows` of the step that has `num_samples` from `first_sample`.

    `carried` turns the tree's count for a source into its draws. Rows past the samples get -1.
    The arrays are the standard library's, which are much quicker to make than NumPy's.
    """
    cdef Held source_table = hold_table(sources, 3), file_table = hold_table(files, 2)
    cdef Held nodes = hold_table(tree, 4), carried_draws = hold_numbers(carried)
    cdef const FileEntry* file_entries = <const FileEntry*>file_table.view.buf
    cdef Py_ssize_t i, file, num_rows = len(rows), num_sources = source_table.view.shape[0]
    cdef int64_t row, sample, source, draw, pass_index, window
    cdef Feistel deal, shuffle
    cdef SourceEntry entry
    require(carried_draws.view.shape[0] == num_sources, "each source must have its carried draws")
    require(num_samples > 0, "a step must have a sample")
    require(0 <= first_sample <= INT64_MAX - num_samples, "samples must fit in 63 bits")
    cdef long long* out[4]
    places = [clone(NO_NUMBERS, num_rows, False) for i in range(4)]
    for i in range(4):
        out[i] = (<array>places[i]).data.as_longlongs
    for i in range(num_rows):
        out[0][i] = PySequence_GetItem(rows, i)  # rows[i] would not check the bounds of a list
    with nogil:
        set_up_feistel(&deal, num_samples, extend_key(rows_key, first_sample))
        for i in range(num_rows):
            row = out[0][i]
            if not 0 <= row < num_samples:
                out[0][i] = out[1][i] = out[2][i] = out[3][i] = -1
                continue
            sample = first_sample + permuted(&deal, row)
            source = source_of(
                <const Node*>nodes.view.buf, nodes.view.shape[0] - 1, num_sources, sample, &draw
            )
            if source >= 0:
                entry = (<const SourceEntry*>source_table.view.buf)[source]
                draw += (<const int64_t*>carried_draws.view.buf)[source]
            if source < 0 or entry.num_windows <= 0 or draw < 0:
                with gil:
                    raise ValueError("the tables are unsound")
            pass_index = draw // entry.num_windows
            set_up_feistel(&shuffle, entry.num_windows, extend_key(entry.key, pass_index))
            window = entry.first_window + permuted(&shuffle, draw % entry.num_windows)
            file = file_of(file_entries, file_table.view.shape[0], window)
            window -= file_entries[file].first_window
            out[0][i] = source
            out[1][i] = file
            out[2][i] = file_entries[file].first_token + window * seq_len
            out[3][i] = pass_index
    return places

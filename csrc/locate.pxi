# From the rows of a step to (source, file, offset, pass), in one call. docs/order.md specifies it.
#
# Windows are numbered through all sources, file after file.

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
    const int64_t[:, ::1] sources not None,
    const int64_t[:, ::1] files not None,
    int64_t seq_len,
    uint64_t rows_key,
    const int64_t[:, ::1] tree not None,
    const int64_t[::1] carried not None,
    int64_t first_sample,
    int64_t num_samples,
    const int64_t[::1] rows not None,
    int64_t[:, ::1] out not None,
):
    """Fill `out[:, i]` for `rows[i]` of the step that has `num_samples` from `first_sample` on.

    `carried` turns the tree's count for a source into its draws. Rows past the samples get -1.
    """
    cdef const Node* nodes = nodes_of(tree)
    cdef Py_ssize_t i, file, num_sources = sources.shape[0]
    cdef int64_t row, sample, source, draw, pass_index, window
    cdef Feistel deal, shuffle
    cdef SourceEntry entry
    require(num_sources > 0 and sources.shape[1] == 3, "a source has three numbers")
    require(files.shape[0] > 0 and files.shape[1] == 2, "a file has two numbers")
    require(carried.shape[0] == num_sources, "each source must have its carried draws")
    require(out.shape[0] == 4 and out.shape[1] == rows.shape[0], "out must be [4, rows]")
    require(num_samples > 0, "a step must have a sample")
    require(0 <= first_sample <= INT64_MAX - num_samples, "samples must fit in 63 bits")
    cdef const SourceEntry* source_entries = <const SourceEntry*>&sources[0, 0]
    cdef const FileEntry* file_entries = <const FileEntry*>&files[0, 0]
    with nogil:
        set_up_feistel(&deal, num_samples, extend_key(rows_key, first_sample))
        for i in range(rows.shape[0]):
            row = rows[i]
            if not 0 <= row < num_samples:
                out[:, i] = -1
                continue
            sample = first_sample + permuted(&deal, row)
            source = source_of(nodes, tree.shape[0] - 1, num_sources, sample, &draw)
            if source >= 0:
                entry = source_entries[source]
                draw += carried[source]
            if source < 0 or entry.num_windows <= 0 or draw < 0:
                with gil:
                    raise ValueError("the tables are unsound")
            pass_index = draw // entry.num_windows
            set_up_feistel(&shuffle, entry.num_windows, extend_key(entry.key, pass_index))
            window = entry.first_window + permuted(&shuffle, draw % entry.num_windows)
            file = file_of(file_entries, files.shape[0], window)
            window -= file_entries[file].first_window
            out[0, i] = source
            out[1, i] = file
            out[2, i] = file_entries[file].first_token + window * seq_len
            out[3, i] = pass_index

# The exact mixture: a binary tree in which every node splits its samples in proportion.
#
# A tree is int64[nodes, 4], with the root last. A child is an earlier node or, if negative, the
# source `~child`. Walks check each node as they reach it, which costs less than the division.

cdef struct Node:
    int64_t left
    int64_t right
    int64_t left_weight
    int64_t weight


cdef inline const Node* nodes_of(const int64_t[:, ::1] tree) except NULL:
    require(tree.shape[0] > 0 and tree.shape[1] == 4, "a tree has nodes of four numbers")
    return <const Node*>&tree[0, 0]


cdef inline bint is_sound(const Node* node, int64_t index, int64_t num_sources) noexcept nogil:
    return (
        0 < node.left_weight <= node.weight
        and -num_sources <= node.left < index
        and -num_sources <= node.right < index
    )


cdef inline int64_t left_count(const Node* node, int64_t count, bint* next_is_left) noexcept nogil:
    """How many of the node's first `count` samples go left."""
    cdef uint64_t weight = node.weight
    cdef uint128_t scaled = <uint128_t>count * <uint64_t>node.left_weight + weight // 2
    cdef uint64_t left = <uint64_t>(scaled // weight)
    cdef uint64_t remainder = <uint64_t>scaled - left * weight
    next_is_left[0] = remainder + <uint64_t>node.left_weight >= weight
    return left


cdef inline int64_t source_of(
    const Node* nodes, int64_t root, int64_t num_sources, int64_t sample, int64_t* earlier
) noexcept nogil:
    """The source of `sample`, or -1 if the tree is unsound, and that source's earlier samples."""
    cdef int64_t left, index = root
    cdef bint goes_left
    cdef Node node
    while index >= 0:
        node = nodes[index]
        if not is_sound(&node, index, num_sources):
            return -1
        left = left_count(&node, sample, &goes_left)
        sample = left if goes_left else sample - left
        index = node.left if goes_left else node.right
    earlier[0] = sample
    return ~index


def mixture_draws(
    const int64_t[:, ::1] tree not None,
    int64_t first_sample,
    int64_t num_sources,
    int64_t[::1] sources not None,
    int64_t[::1] earlier not None,
):
    """For the samples from `first_sample` on: the source, and how many earlier samples drew it."""
    cdef const Node* nodes = nodes_of(tree)
    cdef Py_ssize_t i
    require(num_sources > 0, "there must be a source")
    require(sources.shape[0] == earlier.shape[0], "the outputs must be equally long")
    require(0 <= first_sample <= INT64_MAX - sources.shape[0], "samples must fit in 63 bits")
    with nogil:
        for i in range(sources.shape[0]):
            sources[i] = source_of(
                nodes, tree.shape[0] - 1, num_sources, first_sample + i, &earlier[i]
            )
            if sources[i] < 0:
                with gil:
                    raise ValueError("the tree is unsound")


def mixture_counts(
    const int64_t[:, ::1] tree not None,
    int64_t num_samples,
    int64_t[::1] source_counts not None,
    int64_t[::1] node_counts not None,
):
    """How many of the first `num_samples` samples reach each source and each node."""
    cdef const Node* nodes = nodes_of(tree)
    cdef int64_t index, left
    cdef bint goes_left
    cdef Node node
    require(num_samples >= 0, "num_samples must not be negative")
    require(node_counts.shape[0] == tree.shape[0], "there must be a count for each node")
    with nogil:
        source_counts[:] = 0
        node_counts[:] = 0
        node_counts[tree.shape[0] - 1] = num_samples
        for index in range(tree.shape[0] - 1, -1, -1):
            node = nodes[index]
            if not is_sound(&node, index, source_counts.shape[0]):
                with gil:
                    raise ValueError("the tree is unsound")
            left = left_count(&node, node_counts[index], &goes_left)
            hand_down(node.left, left, &source_counts[0], &node_counts[0])
            hand_down(node.right, node_counts[index] - left, &source_counts[0], &node_counts[0])


cdef inline void hand_down(
    int64_t child, int64_t count, int64_t* source_counts, int64_t* node_counts
) noexcept nogil:
    if child < 0:
        source_counts[~child] += count
    else:
        node_counts[child] += count

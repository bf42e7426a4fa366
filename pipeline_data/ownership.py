"""Which PP rank loads which micro-batches. Needs neither torch nor the extension."""

from . import _checks


def mpipe_owned_micros(
    pp_size: int, micro_batch_num: int, pp_rank: int, mode: str = "full"
) -> frozenset[int]:
    """The micro-batches of a step that `pp_rank` loads.

    With 4 ranks and 6 micro-batches, "full" gives {0, 4} {1, 5} {2} {3} and "min" gives
    {0, 4, 5} {1} {2} {3}. Ranks from `micro_batch_num` on own nothing.
    """
    pp_size = _checks.integer("pp_size", pp_size, 1)
    micro_batch_num = _checks.integer("micro_batch_num", micro_batch_num, 1)
    pp_rank = _checks.index("pp_rank", pp_rank, pp_size)
    _checks.one_of("mode", mode, ("full", "min"))
    num_owners = min(pp_size, micro_batch_num)
    if pp_rank >= num_owners:
        return frozenset()
    if mode == "full":
        return frozenset(range(pp_rank, micro_batch_num, num_owners))
    leftovers = range(num_owners, micro_batch_num) if pp_rank == 0 else ()
    return frozenset((pp_rank, *leftovers))

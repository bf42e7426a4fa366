"""What a rank must get, worked out from the stream alone."""

import numpy as np

FIELDS = ("input_ids", "targets", "segment_ids", "position_ids")


def rows_of(batch_size, micro_batch_size, dp_rank=0, dp_size=1):
    return [
        (m * dp_size + dp_rank) * micro_batch_size + i
        for m in range(batch_size // dp_size // micro_batch_size)
        for i in range(micro_batch_size)
    ]


def assert_is_share(batch, loader, columns=slice(None)):
    stream, topology = loader.stream, loader.topology
    size = stream.batch_size(batch.step)
    rows = rows_of(size, loader.micro_batch_size, topology.dp_rank, topology.dp_size)
    whole = stream.batch(batch.step, rows)
    for name in FIELDS:
        expected = getattr(whole, name)[:, columns]
        np.testing.assert_array_equal(getattr(batch, name).cpu().numpy(), expected, strict=True)
    assert batch.source_ids.tolist() == stream.locate(batch.step, rows).source.tolist()
    assert batch.num_targets == np.sum(whole.targets[:, columns] != -100)
    assert batch.micro_batch_num * loader.micro_batch_size == len(rows)
    positions = whole.position_ids.reshape(batch.micro_batch_num, -1)
    ends = [[*np.flatnonzero(micro == 0), len(micro)] for micro in positions]
    width = max(map(len, ends))
    assert batch.cu_seqlens.tolist() == [row + row[-1:] * (width - len(row)) for row in ends]
    assert batch.max_seqlen == positions.max() + 1


def steps_of(loader, count=None, loop=None):
    """Checks each batch of a new loop, or of `loop`, and returns their steps."""
    steps = []
    for batch in loop or loader:
        assert_is_share(batch, loader)
        steps.append(batch.step)
        if len(steps) == count:
            break
    return steps

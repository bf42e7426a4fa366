"""The fields that the rows of docs/order.md must have."""

import numpy as np


def documents_of(lengths):
    ends = np.cumsum(lengths).tolist()
    return [(end - length, end) for length, end in zip(lengths, ends, strict=True)]


def packed_fields(pieces, tokens, ends, seq_len, multiple=1, mask=None):
    """The four fields of a row. `ends` is a set, and includes the end of the file."""
    inputs, targets, sizes = [], [], []
    for offset, length in pieces:
        goes_on = length == seq_len and offset + length not in ends
        padding, following = -length % multiple, range(offset + 1, offset + length + goes_on)
        inputs += [*tokens[offset : offset + length], *[0] * padding]
        targets += [tokens[at] if mask is None or mask[at] else -100 for at in following]
        targets += [-100] * (len(inputs) - len(targets))
        sizes.append(length + padding)
    rest = seq_len - len(inputs)
    return {
        "input_ids": inputs + [0] * rest,
        "targets": targets + [-100] * rest,
        "segment_ids": [n for n, size in enumerate([*sizes, rest]) for _ in range(size)],
        "position_ids": [position for size in [*sizes, rest] for position in range(size)],
    }


def rows_of(stream, step):
    """For each row: its file, its pieces and its fields."""
    batch, (row, file, offset, length) = stream.batch(step), stream.pieces(step)
    return [
        (
            file[row == n][0] if n in row else None,
            list(zip(offset[row == n].tolist(), length[row == n].tolist(), strict=True)),
            {name: getattr(batch, name)[n].tolist() for name in batch.fields},
        )
        for n in range(stream.batch_size(step))
    ]

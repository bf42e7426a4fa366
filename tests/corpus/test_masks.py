import os
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline_data import ReadOnceDataset, Source, StateError, TokenFile, TokenFileError
from tests.corpora import stream_of, write_datatrove, write_megatron, write_npy, write_raw
from tests.specification import packed_fields, rows_of

LENGTHS = [64] * 40
TOKENS = 1000 + np.arange(2560)
MASK = np.arange(2560) % 64 >= 40


def open_instruct(folder, part=0):
    write_raw(folder / f"labels_mask_part_{part:04}.npy", MASK, "bool")
    return write_raw(folder / f"token_ids_part_{part:04}.npy", TOKENS, "uint16")


def datatrove(folder):
    write_raw(folder / "a.ds.loss", MASK, "uint8")
    return Source("a", write_datatrove(folder / "a.ds", TOKENS, lengths=LENGTHS))


def neox(folder, labels=None):
    write_megatron(folder / "a_text_document", TOKENS)
    labels = np.where(MASK, TOKENS, -100) if labels is None else labels
    write_megatron(folder / "a_label_document", labels, "int32")
    return Source("a", folder, loss_mask_paths=folder / "a_label_document")


def named(write, dtype):
    return lambda folder: Source(
        "a", write_npy(folder / "a.npy", TOKENS), loss_mask_paths=write(folder / "m", MASK, dtype)
    )


LAYOUTS = {
    "datatrove": datatrove,
    "open-instruct's folder": lambda f: Source("a", open_instruct(f).parent, dtype="uint16"),
    "open-instruct's glob": lambda f: Source(
        "a", open_instruct(f).parent / "*.npy", dtype="uint16"
    ),
    "open-instruct's tokens alone": lambda f: Source("a", open_instruct(f), dtype="uint16"),
    "GPT-NeoX's tokens alone": lambda f: neox(f) and Source("a", f / "a_text_document"),
    "named beside": lambda f: Source(
        "a", open_instruct(f).parent, dtype="uint16", loss_mask_paths=f / "labels*"
    ),
    "GPT-NeoX": neox,
    "npy of bools": named(write_npy, "bool"),
    "npy of bytes": named(write_npy, "uint8"),
    "headerless": named(write_raw, "bool"),
}


def targets_of(stream):
    return sorted(token for token in stream.batch(0).targets.flat if token != -100)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_masks_the_same_targets_and_has_the_same_state(tmp_path, layout):
    stream = stream_of(LAYOUTS[layout](tmp_path / "a"), seq_len=32, global_batch_size=79)
    assert (len(stream.files), stream.num_windows) == (1, {"a": 79})
    assert targets_of(stream) == TOKENS[: 79 * 32 + 1][MASK[: 79 * 32 + 1]].tolist()
    other = stream_of(datatrove(tmp_path / "b"), seq_len=32, global_batch_size=79)
    assert stream.state_at(1) == other.state_at(1)


@given(
    seq_len=st.sampled_from([2, 8, 70, 200]),
    options=st.sampled_from(
        [
            {},
            {"packing": "best_fit"},
            {"packing": "whole", "overlong": "split", "pad_to_multiple": 2},
        ]
    ),
    run=st.sampled_from([1, 7, 150]),
    seed=st.integers(0, 2**32),
)
def test_a_target_is_masked_where_its_token_is_under_every_packing(
    tmp_path, seq_len, options, run, seed
):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 2 * seq_len, 20) + np.eye(20, dtype=int)[0] * seq_len
    tokens = 1 + np.arange(lengths.sum())
    mask = rng.integers(2, size=len(tokens)).repeat(run)[: len(tokens)]
    path = write_megatron(tmp_path / "a", tokens, lengths=lengths)
    write_raw(f"{path}.loss", mask, "uint8")
    ends = set(np.cumsum(lengths).tolist()) if options else set()
    multiple = options.get("pad_to_multiple", 1)
    stream = stream_of(Source("a", path, **options), seq_len=seq_len, allow="cut_chats")
    for _, pieces, fields in rows_of(stream, 0):
        assert fields == packed_fields(pieces, tokens, ends, seq_len, multiple, mask)


@pytest.mark.parametrize("write", [open_instruct, datatrove, neox])
def test_a_mask_that_is_found_can_be_ignored(tmp_path, write):
    write(tmp_path)
    with warnings.catch_warnings(action="error"):
        stream = stream_of(Source("a", tmp_path, dtype="uint16", ignore_loss_mask=True))
    assert (len(stream.files), len(targets_of(stream))) == (1, 32)


def test_a_mask_is_never_read_as_tokens(tmp_path):
    open_instruct(tmp_path / "a").unlink()
    neox(tmp_path / "b")
    datatrove(tmp_path / "c")
    for pattern in ("a", "a/labels_mask_part_0000.npy", "b", "b/*_document", "c/a.ds.loss"):
        with pytest.raises(TokenFileError, match="is a loss mask.*loss_mask_paths"):
            stream_of(Source("a", tmp_path / pattern, dtype="uint16"))
    with pytest.raises(TokenFileError, match="ReadOnceDataset would not apply"):
        ReadOnceDataset([tmp_path / "c/a.ds"], 8, [1], 0, 1, 0)
    assert TokenFile(tmp_path / "c/a.ds").num_tokens == 2560


@pytest.mark.parametrize(
    ("mask", "dtype", "message"),
    [
        (MASK[1:], "bool", "has 2,559 values, but .*a.npy has 2,560 tokens"),
        (MASK * 2, "uint8", "has the value 2"),
        (MASK, "int64", "holds int64.*astype"),
    ],
)
def test_a_mask_that_does_not_fit_is_an_error_that_names_it(tmp_path, mask, dtype, message):
    paths = write_npy(tmp_path / "a.npy", TOKENS), write_npy(tmp_path / "m.npy", mask, dtype)
    with pytest.raises(TokenFileError, match=f"{paths[1]} {message}"):
        stream_of(Source("a", paths[0], loss_mask_paths=paths[1]))


def test_a_bad_value_outside_the_sample_is_an_error_when_it_is_read(tmp_path):
    path = write_npy(tmp_path / "a.npy", np.arange(40_001))
    write_raw(f"{path}.loss", 1 + 6 * (np.arange(40_001) == 9999), "uint8")
    stream = stream_of(Source("a", path), seq_len=10_000, global_batch_size=4)
    with pytest.raises(TokenFileError, match=r"a\.npy\.loss has the value 7"):
        stream.batch(0)


def test_shifted_labels_are_refused(tmp_path):
    with pytest.raises(TokenFileError, match="label 1,001 at offset 0.*not shifted"):
        stream_of(neox(tmp_path, labels=TOKENS + 1))


def test_masks_follow_the_order_of_paths_and_not_that_of_their_names(tmp_path):
    paths = [write_npy(tmp_path / name, TOKENS + n * 10**4) for n, name in enumerate("ba")]
    masks = [write_npy(tmp_path / name, MASK * 0 + n, "bool") for n, name in enumerate("xy")]
    stream = stream_of(Source("a", paths, loss_mask_paths=masks), global_batch_size=99)
    assert min(targets_of(stream)) > 10**4
    with pytest.raises(TokenFileError, match="2 token files but 1 loss masks"):
        stream_of(Source("a", paths, loss_mask_paths=masks[0]))


def test_masks_in_the_wrong_order_or_one_that_was_lost_are_refused(tmp_path):
    paths = [open_instruct(tmp_path, part) for part in range(2)]
    masks = sorted(tmp_path.glob("labels*"), reverse=True)
    with pytest.raises(TokenFileError, match="the order of paths"):
        stream_of(Source("a", paths, dtype="uint16", loss_mask_paths=masks))
    masks[0].unlink()
    with pytest.raises(TokenFileError, match="token_ids_part_0001.npy has none.*copy it again"):
        stream_of(Source("a", tmp_path, dtype="uint16"))


def test_validation_has_masks_too(tmp_path):
    tokens, held_out = (write_npy(tmp_path / name, TOKENS) for name in ("a", "v"))
    mask, sizes = write_npy(tmp_path / "m", MASK, "bool"), {"seq_len": 64, "split": "validation"}
    tail = stream_of(Source("a", tokens, loss_mask_paths=mask, validation_tokens=128), **sizes)
    assert targets_of(tail) == TOKENS[-88:-64].tolist()
    options = {"loss_mask_paths": mask, "validation_paths": held_out}
    own = stream_of(Source("a", tokens, **options, validation_loss_mask_paths=mask), **sizes)
    assert len(targets_of(own)) == 8 * 24
    with pytest.raises(TokenFileError, match="validation_loss_mask_paths"):
        stream_of(Source("a", tokens, **options), **sizes)


def test_another_mask_is_another_past(tmp_path):
    source = datatrove(tmp_path)
    state, mask = stream_of(source).state_at(1), Path(tmp_path, "a.ds.loss")
    write_raw(mask, ~MASK, "uint8")
    with pytest.raises(StateError, match="has other loss masks"):
        stream_of(source).resume_step(state)
    os.unlink(mask)
    with pytest.raises(StateError, match="has lost loss masks"):
        stream_of(source).resume_step(state)


@pytest.mark.parametrize("ending", ["_mask.npy", ".npy.loss"])
def test_masks_whose_names_show_another_pairing_are_refused(tmp_path, ending):
    tokens = [write_npy(tmp_path / f"t/shard_{n}.npy", n + TOKENS) for n in (1, 2, 10)]
    masks = [
        write_npy(tmp_path / f"m/shard_{n}{ending}", np.roll(MASK, n), "?") for n in (1, 2, 10)
    ]
    # Sorted, shard_10_mask.npy comes before shard_1_mask.npy, but shard_10.npy after shard_1.npy.
    wrong = tmp_path / "m" if ending == "_mask.npy" else [masks[2], masks[0], masks[1]]
    with pytest.raises(TokenFileError, match="is the mask of .*shard_10.npy.* of .*shard_1.npy's"):
        stream_of(Source("a", tmp_path / "t", loss_mask_paths=wrong))
    stream = stream_of(Source("a", tokens, loss_mask_paths=masks), seq_len=64)
    batch, where = stream.batch(0), stream.locate(0)
    for targets, file in zip(batch.targets, where.file, strict=True):
        assert np.array_equal(targets != -100, np.roll(MASK, (1, 10, 2)[file])[1:65])


def test_a_mask_under_an_unknown_name_among_the_tokens_is_an_error(tmp_path):
    write_npy(tmp_path / "a.npy", TOKENS)
    write_npy(tmp_path / "a_mask.npy", MASK, "uint8")
    with pytest.raises(TokenFileError, match="a_mask.npy would be trained on as tokens"):
        stream_of(Source("a", tmp_path))


def test_filling_an_earlier_batch_applies_the_mask_too(tmp_path):
    stream = stream_of(datatrove(tmp_path), seq_len=50, eot_token_id=1063)
    out = stream.batch(0)
    for step in range(1, 4):
        assert np.array_equal(stream.batch(step, out=out).targets, stream.batch(step).targets)

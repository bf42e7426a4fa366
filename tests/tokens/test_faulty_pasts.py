"""States that 0.2.0 saved in runs on data that is now refused, or read otherwise."""

import json
from pathlib import Path

import numpy as np
import pytest

from pipeline_data import Source, StateError, TokenFileError
from tests.corpora import first_tokens, stream_of, write_olmo, write_raw

SAVED = json.loads(Path(__file__).with_name("faulty_pasts.json").read_text())
TOKENS = np.arange(1, 402)


def stream_on(path, allow=(), **options):
    return stream_of(Source("a", path, dtype="uint32", **options), allow=allow)


def assert_goes_on(stream, kind, **how):
    step = stream.resume_step(SAVED[kind]["state"], **how)
    assert first_tokens(stream, [step]) == SAVED[kind]["following"]


def test_a_run_that_missed_its_mask(tmp_path):
    path = write_raw(tmp_path / "token_ids_part_0.npy", TOKENS)
    write_raw(tmp_path / "labels_mask_part_0.npy", TOKENS % 2, "bool")
    with pytest.raises(StateError, match="got loss masks.*strict=False.*ignore_loss_mask"):
        assert_goes_on(stream_on(path), "mask")
    assert_goes_on(stream_on(path, ignore_loss_mask=True), "mask")
    with pytest.warns(UserWarning, match="got loss masks"):
        assert_goes_on(stream_on(path), "mask", strict=False)


def test_a_run_that_read_a_shard_of_zeros(tmp_path):
    write_olmo(tmp_path / "0.npy", TOKENS, lengths=[401])
    write_raw(tmp_path / "1.npy", TOKENS * 0).with_suffix(".csv.gz").touch()
    with pytest.raises(StateError, match='had 2 files.*allow=."zeros"'):
        assert_goes_on(stream_on(tmp_path), "zeros")
    assert_goes_on(stream_on(tmp_path, "zeros"), "zeros")


def test_a_run_that_read_a_file_twice(tmp_path):
    first, _ = (write_raw(tmp_path / name, TOKENS) for name in ("0.bin", "1.bin"))
    with pytest.raises(TokenFileError, match='allow=."same_tokens"'):
        stream_on(tmp_path)
    with pytest.raises(StateError, match="old paths with the refusal's word in allow"):
        assert_goes_on(stream_on(first), "twice")
    assert_goes_on(stream_on(tmp_path, "same_tokens"), "twice")

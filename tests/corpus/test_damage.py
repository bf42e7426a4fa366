"""Files that their writers or their users have left in a state that would train on garbage."""

import gzip

import numpy as np
import pytest

from pipeline_data import RecipeError, Source, TokenFileError
from tests.corpora import documents, stream_of, write_megatron, write_npy, write_olmo, write_raw

TOKENS = documents(50_000, 0, vocab_size=100_000, mean_length=30)


@pytest.mark.parametrize("table", [b"", gzip.compress(b"")])
@pytest.mark.parametrize("options", [{}, {"packing": "best_fit"}, {"validation_tokens": 500}])
def test_dolmas_shard_of_zeros_is_left_out(tmp_path, table, options):
    real = write_olmo(tmp_path / "part-0.npy", TOKENS, lengths=[50] * 1000)
    write_raw(tmp_path / "part-1.npy", np.zeros(99_999)).with_suffix(".csv.gz").write_bytes(table)
    for split in ("train", "validation")[: 1 + ("validation_tokens" in options)]:
        found, expected = (
            stream_of(Source("a", paths, dtype="uint32", **options), split=split)
            for paths in (tmp_path, real)
        )
        assert found.state_at(1) == expected.state_at(1) and len(found.files) == 1
    assert len(stream_of(Source("a", tmp_path, dtype="uint32"), allow="zeros").files) == 2


@pytest.mark.parametrize("num_real", [0, 1000])
def test_other_files_that_end_in_zeros(tmp_path, num_real):
    path = write_npy(tmp_path / "a", [*TOKENS[:num_real], *[0] * 5000])
    for options in (
        {},
        {"loss_mask_paths": write_raw(tmp_path / "m", [1] * (num_real + 5000), "u1")},
    ):
        with pytest.raises(TokenFileError, match="last 4,096 tokens .* are all 0.*again"):
            stream_of(Source("a", path, **options))
    write_raw(f"{path}.loss", np.arange(num_real + 5000) < num_real, "uint8")  # so it is padding
    assert stream_of(Source("a", path)).files


def test_a_table_that_stops_early(tmp_path):
    path = write_olmo(tmp_path / "a.npy", TOKENS, lengths=[30] * 3)
    source = Source("a", path, dtype="uint32", packing="whole", overlong="drop")
    settings = {"seq_len": 512, "eot_token_id": 0, "global_batch_size": 1}
    with pytest.raises(TokenFileError, match="covers 90 of the 50,000 .* move it away"):
        stream_of(source, **settings)
    path.with_suffix(".csv.gz").unlink()
    stream = stream_of(source, **settings)
    assert sum(stream.pieces(n).length.sum() for n in range(stream.num_windows["a"])) == 50_000


def test_uint32_that_is_declared_as_uint16_is_found_behind_a_dull_start(tmp_path):
    path = write_raw(tmp_path / "a.bin", [*[5] * 100, *TOKENS])
    with pytest.raises(TokenFileError, match='read as uint16.* Pass dtype="uint32"'):
        stream_of(Source("a", path, dtype="uint16"))
    assert stream_of(Source("a", path, dtype="uint32")).files[0].read(100, 9).tolist() == [
        *TOKENS[:9]
    ]


def test_a_packed_source_does_not_hold_out_far_more_than_it_is_asked(tmp_path):
    path = write_megatron(tmp_path / "a", np.arange(201_001), "int32", lengths=[1000, 200_001])
    source = Source("a", path, packing="best_fit", validation_tokens=1000)
    with pytest.raises(RecipeError, match="hold out 200,001 tokens, not 1,000.*large_holdout"):
        stream_of(source)
    assert stream_of(source, allow="large_holdout").num_windows == {"a": 250}


@pytest.mark.parametrize("delimiter", [{"eot_token_id": 0}, {"bos_token_id": 0}])
def test_a_delimiter_that_the_documents_of_an_index_lack(tmp_path, delimiter):
    path = write_megatron(tmp_path / "a", np.arange(1, 10), lengths=[3, 3, 3])
    with pytest.raises(TokenFileError, match='neither end nor start.*boundaries="index"'):
        stream_of(Source("a", path), seq_len=8, **delimiter)
    cured = stream_of(Source("a", path, boundaries="index"), seq_len=8, **delimiter)
    assert cured.batch(0).segment_ids[0].tolist() == [0, 0, 0, 1, 1, 1, 2, 2]

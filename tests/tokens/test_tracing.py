"""From steps to documents, and back."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline_data import Phase, Source, TokenFileError
from tests.corpora import documents, stream_of, write_megatron, write_npy, write_olmo

KINDS = [{}, {"boundaries": "index"}, {"packing": "best_fit"}]
KINDS += [{"packing": "whole", "overlong": overlong} for overlong in ("split", "truncate", "drop")]
PHASES = [
    Phase(12, skip_steps=2),
    Phase(14, seq_len=4, weights={"a": 5, "b": 1}),
    Phase(17, weights={"b": 1}, seq_len=6),
    Phase(19, seq_len=16, global_batch_size=3, weights={"a": 1}),
    Phase(22, seq_len=8, skip_steps=1),
]


@settings(max_examples=80)
@given(
    files=st.lists(st.lists(st.integers(0, 20), max_size=12), min_size=1, max_size=2),
    options=st.sampled_from(KINDS),
    shuffle=st.sampled_from(["rows", "documents"]),
    split=st.sampled_from(["train", "train", "validation"]),
    phases=st.sets(st.sampled_from(PHASES)),
    has_ramp=st.booleans(),
)
def test_steps_of_is_a_search_through_all_steps(
    tmp_path_factory, files, options, shuffle, split, phases, has_ramp
):
    folder, files = tmp_path_factory.mktemp("a"), [[*own, *[3, 4] * 6] for own in [*files, []]]
    lengths, firsts = [*itertools.chain(*files)], np.cumsum([1, *map(sum, files)])
    for number, own in enumerate(files):
        write_megatron(folder / f"a/{number}", firsts[number] + np.arange(sum(own)), lengths=own)
    own = Source("a", folder / "a", weight=2, validation_tokens=20, shuffle=shuffle, **options)
    other = Source("b", write_megatron(folder / "b", 1000 + np.arange(99)), weight=1)
    ramp = {"start": 2, "increment": 2, "samples": 20} if has_ramp else None
    sizes = {"seq_len": 8, "global_batch_size": 6, "batch_size_ramp": ramp}
    stream = stream_of(other, own, split=split, phases=phases, **sizes)

    owner = np.repeat(np.arange(len(lengths)), lengths)  # of each token, less 1
    seen = {number: set() for number in range(len(lengths))}
    for step in range(stream.num_steps or 26):
        inputs, found = stream.batch(step).input_ids, stream.documents(step)
        expected = np.where((inputs > 0) & (inputs < 1000), owner[(inputs - 1) % len(owner)], -1)
        told = np.full_like(inputs, -1)
        for row, source, number, column, length in zip(*found, strict=True):
            told[row, column : column + length] = number if source == 1 else -1
        assert np.array_equal(told, expected)
        for row, column in np.argwhere(expected >= 0).tolist():
            seen[expected[row, column]].add((step, row))
    assert stream.tracer.steps_of(1, list(seen), 26) == {n: sorted(at) for n, at in seen.items()}
    for number in (0, len(lengths) - 1):
        assert stream.steps_of("a", number, end_step=13) == sorted(
            p for p in seen[number] if p[0] < 13
        )
        assert stream.document("a", number).tokens().tolist() == [
            *np.flatnonzero(owner == number) + 1
        ]


@pytest.mark.parametrize("options", KINDS[2:4])
def test_documents_are_found_in_every_group_of_a_packed_file(tmp_path, options):
    lengths = np.random.default_rng(0).integers(1, 7, 1500).tolist()
    lengths[700] = 2500  # it runs through a whole group
    path = write_megatron(tmp_path / "a", np.arange(sum(lengths)), lengths=lengths)
    stream = stream_of(Source("a", path, **options), global_batch_size=4000)
    found = stream.documents(0)
    for number in range(0, 1500, 25):
        rows = np.unique(found.row[found.document == number]).tolist()
        assert stream.steps_of("a", number, end_step=1) == [(0, row) for row in rows] != []


def test_a_step_far_into_the_run(tmp_path):
    rare = Source("a", write_npy(tmp_path / "a.npy", documents(500, 0)), weight=1)
    other = Source("b", write_npy(tmp_path / "b.npy", documents(500, 1)), weight=10**9)
    stream = stream_of(rare, other, eot_token_id=0)
    places = stream.steps_of("a", 7, end_step=10**12)
    assert len(places) >= 64
    for step, row in places:
        assert (0, 7) in zip(*stream.documents(step, [row])[1:3], strict=True)


def test_held_out_files_are_numbered_last_and_dolmas_table_has_origins(tmp_path):
    paths = [
        write_olmo(tmp_path / f"{n}.npy", n + np.arange(1, 10), lengths=[4, 5]) for n in (0, 1)
    ]
    source = Source("a", paths[1], dtype="uint32", validation_paths=paths[0], packing="best_fit")
    training, validation = (stream_of(source, split=split) for split in ("train", "validation"))
    assert set(validation.documents(0).document.tolist()) == {2, 3}
    document = training.document("a", 3)
    assert (document.file, document.path, document.offset) == (-1, paths[0], 4)
    assert (validation.document("a", 3).file, document.origin) == (0, ("a.json", 1, "id, 9"))
    assert training.steps_of("a", 3, end_step=9) == []
    with pytest.raises(IndexError, match="documents 0 to 3, so it has no 4"):
        training.steps_of("a", 4, end_step=9)
    with pytest.raises(ValueError, match="source must be one of 'a'"):
        training.document("b", 0)


def test_a_source_without_ends_says_what_it_needs(tmp_path):
    with pytest.raises(TokenFileError, match="for finding its documents.*eot_token_id"):
        stream_of(Source("a", write_npy(tmp_path / "a.npy", range(99)))).documents(0)

"""A bucket gives the batches and the states of a disk."""

import dataclasses
import gzip
import json
import logging
import pickle
import time
from pathlib import Path

import numpy as np
import pytest

from pipeline_data import PipelineLoader, Recipe, Source, TokenFile, TokenFileError, TokenStream
from tests import corpora
from tests.loaders.expected import FIELDS, steps_of
from tests.storage.remote.support import NO_HEDGES, all_that_shows
from tools.servers.backends import Buckets
from tools.servers.environment import SECRET_KEY
from tools.servers.messages import error
from tools.servers.proxy import FAULTS, AtRandom, Proxy

pytestmark = pytest.mark.slow

TOKENS = 9000  # in every file, far more than opening it fetches
PACKINGS = {
    "windows": {},
    "windows by index": {"boundaries": "index"},
    "best_fit": {"packing": "best_fit"},
    "whole": {"packing": "whole", "overlong": "split", "pad_to_multiple": 2},
}


def write_formats(root):
    """Two files of each format, in a folder each. Returns each source's options."""
    for n in range(2):
        tokens = corpora.documents(TOKENS, n)
        ends = np.union1d(np.flatnonzero(tokens == 0) + 1, [TOKENS])
        mask = np.random.default_rng(n).random(TOKENS) < 0.7
        corpora.write_megatron(root / f"megatron/{n}", tokens)
        corpora.write_npy(root / f"npy/deep/{n}.npy", tokens, ">i8")
        corpora.write_npy(root / f"masks/{n}.npy", mask, "bool")
        corpora.write_raw(root / f"raw/{n}.bin", tokens)
        (root / "llmc").mkdir(exist_ok=True)
        corpora.write_llmc(root / f"llmc/{n}.bin", tokens)
        corpora.write_datatrove(root / f"datatrove/{n}.ds", tokens, index=False)
        corpora.write_raw(root / f"datatrove/{n}.ds.index", ends, "<u8")
        corpora.write_raw(root / f"datatrove/{n}.ds.loss", mask, "u1")
        corpora.write_raw(root / f"olmo/{n}.npy", tokens)
        lines = "".join(f"{a},{b},x\n" for a, b in zip([0, *ends], ends, strict=False))
        (root / f"olmo/{n}.csv.gz").write_bytes(gzip.compress(lines.encode()))


def stream_under(*roots, split="train", **options):
    """A source for each format. They take turns at `roots`."""
    patterns = {"megatron": "megatron/", "npy": "n*/**/?.npy", "raw": "raw/*.bin"}
    sources = []
    for n, name in enumerate(["megatron", "npy", "raw", "llmc", "datatrove", "olmo"]):
        own = {"dtype": "uint32"} if name in ("raw", "olmo") else {}
        own |= {"loss_mask_paths": f"{roots[0]}/masks"} if name == "npy" else {}
        path = f"{roots[n % len(roots)]}/{patterns.get(name, name)}"
        sources.append(Source(name, path, validation_tokens=100, **own, **options))
    return corpora.stream_of(*sources, split=split, seq_len=8, global_batch_size=12, eot_token_id=0)


def assert_same_batches(stream, other, steps):
    for step in steps:
        ours, theirs = stream.batch(step), other.batch(step)
        for name in FIELDS:
            np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name), strict=True)


@pytest.mark.parametrize("packing", PACKINGS)
def test_every_format_and_packing(bucket, tmp_path, packing):
    disk, options = tmp_path / "disk", PACKINGS[packing]
    write_formats(disk)
    local, remote = (stream_under(root, **options) for root in (disk, bucket.upload(disk)))
    assert_same_batches(remote, local, [0, 5000])
    assert (local.batch(0).targets == -100).any()
    assert remote.state_at(7) == local.state_at(7)
    assert remote.num_windows == local.num_windows


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("split", ["train", "validation"])
def test_a_loader_over_a_disk_and_two_buckets(folder, packing, split):
    write_formats(folder.path)
    options = {"split": split, **PACKINGS[packing]}
    local = stream_under(folder.path, **options)
    mixed = stream_under(folder.url, folder.path, "gs://bucket", **options)
    mixed = pickle.loads(pickle.dumps(mixed))
    assert_same_batches(mixed, local, range(4))
    assert steps_of(PipelineLoader(mixed, micro_batch_size=2, end_step=4)) == [0, 1, 2, 3]


def test_a_state_moves_from_a_disk_to_a_bucket_and_back(folder):
    write_formats(folder.path)
    state, steps = None, []
    for root in (folder.path, folder.url, folder.path):
        with PipelineLoader(stream_under(root, packing="best_fit"), micro_batch_size=2) as loader:
            if state:
                loader.load_state_dict(json.loads(state))
            steps += steps_of(loader, 2)
            state = json.dumps(loader.state_dict())
    assert steps == list(range(6))


@pytest.mark.parametrize("packing", ["windows", "best_fit"])
def test_no_fault_changes_a_batch(folder, packing):
    write_formats(folder.path)
    local = stream_under(folder.path, packing=packing)
    quick = {"stall_seconds": 0.3, "hedge_seconds": 0.05}
    folder.proxy.configure(AtRandom(dict.fromkeys(FAULTS, 0.01)), slow_seconds=1000)
    stream = stream_under(folder.url, packing=packing, storage_options=quick)
    with PipelineLoader(stream, micro_batch_size=2, end_step=12) as loader:
        for batch in loader:
            assert np.array_equal(batch.targets, local.batch(batch.step).targets)
        assert batch.step == 11
        assert loader.stats["retries"] > 0


def counting_stream(folder, **options):
    corpora.counting_source(folder.path, "web", [20_000, 20_000])
    source = Source("web", f"{folder.url}/web", storage_options=NO_HEDGES | options)
    stream = corpora.stream_of(source, seq_len=8, global_batch_size=8)
    folder.proxy.take_records()
    return stream


def test_a_window_is_one_exact_request_and_stats_count_it(folder):
    with PipelineLoader(counting_stream(folder), micro_batch_size=2, end_step=9) as loader:
        assert len(list(loader)) == 9
        records, stats = folder.proxy.take_records(), loader.stats
    assert [record.num_bytes for record in records] == [9 * 4] * 72
    assert (stats["requests"], stats["retries"], stats["bytes_fetched"]) == (72, 0, 72 * 36)


def test_requests_of_several_steps_are_in_flight_and_look_ahead_is_bounded(folder):
    stream = counting_stream(folder, max_requests=24)
    folder.proxy.configure(delay_seconds=0.3)
    with PipelineLoader(stream, micro_batch_size=2) as loader:
        batches = iter(loader)
        for _ in range(4):
            next(batches)
        assert max(record.in_flight for record in folder.proxy.take_records()) == 24
        folder.proxy.configure()
        time.sleep(1)
        assert len(folder.proxy.take_records()) < 8 * 24


def test_an_object_that_is_replaced_in_mid_run_stops_the_loader(folder):
    with PipelineLoader(counting_stream(folder), micro_batch_size=2, end_step=500) as loader:
        batches = iter(loader)
        next(batches)
        old = (folder.path / "web/0001.npy").read_bytes()
        folder.put("web/0001.npy", old[:5000] + bytes(len(old) - 5000))
        with pytest.raises(TokenFileError, match="s3://bucket/web/0001.npy has been replaced"):
            for batch in batches:
                assert (batch.targets == batch.input_ids + 1).all()


def test_a_token_file_by_its_prefix_with_options(folder):
    corpora.write_megatron(folder.path / "inner/web", np.arange(TOKENS))
    with Proxy(Buckets(folder.path)) as other:
        file = TokenFile(Path("s3://inner/web"), storage_options={"endpoint": other.url()})
        assert len(other.take_records()) <= 6
        assert (file.format, file.read(8000, 2).tolist()) == ("megatron", [8000, 8001])
    assert str(file.path) == "s3://inner/web.bin"


@pytest.mark.parametrize(
    ("end", "message"),
    [("/wob", "s3://bucket/wob does not exist"), ("/web/*.bin", "matches no token file")],
)
def test_a_path_that_names_nothing(folder, end, message):
    counting_stream(folder)
    with pytest.raises(TokenFileError, match=message):
        corpora.stream_of(Source("web", folder.url + end))


@pytest.mark.parametrize("end", ["/web", "/web/", "/web/*.npy", "/w*/0.npy", "/web/0.npy", ""])
@pytest.mark.filterwarnings("error::UserWarning")
def test_no_permission_is_not_taken_for_no_files(folder, end):
    folder.proxy.configure(lambda _: error(403, "AccessDenied"))
    with pytest.raises(TokenFileError, match="permission is denied"):
        corpora.stream_of(Source("web", folder.url + end))


def test_no_secret_is_in_a_recipe_a_pickle_a_state_a_log_or_a_message(folder, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "pipeline_data")
    corpora.write_npy(folder.path / "a.npy", np.arange(TOKENS))
    corpora.write_npy(folder.path / "b.npy", np.arange(TOKENS) + 1)
    corpora.write_npy(folder.path / "mask.npy", np.ones(TOKENS), "bool")
    signed = f"{folder.web_url}/{{}}.npy?sig=hush".format
    (tmp_path / "recipe.toml").write_text(f"""
        seq_len = 8
        global_batch_size = 4
        [[sources]]
        name = "a"
        paths = "{signed("a")}"
        loss_mask_paths = "{signed("mask")}"
        [[sources]]
        name = "b"
        paths = "s3://bucket/b.npy"
    """)
    folder.proxy.configure(
        lambda r: None if "authorization" in r.headers or r.query else error(403, "AccessDenied")
    )
    recipe = Recipe.from_toml(tmp_path / "recipe.toml")
    stream = TokenStream(recipe, retry_seconds=0.1)
    assert steps_of(PipelineLoader(stream, micro_batch_size=2, end_step=2)) == [0, 1]
    folder.proxy.configure(lambda r: error(403, "AccessDenied", Message=r.target))
    with pytest.raises(TokenFileError, match="permission is denied") as caught:
        stream.batch(5)
    shown = [recipe, recipe.to_toml(), dataclasses.asdict(recipe), stream.files, caplog.text]
    shown += [pickle.dumps(stream), stream.state_at(2), all_that_shows(caught.value)]
    assert "hush" not in repr(shown) and SECRET_KEY not in repr(shown)


@pytest.mark.parametrize(("by_name", "most"), [(False, 5), (True, 7)])
def test_opening_a_pair_takes_few_requests(folder, by_name, most):
    names = [f"web/{number}" for number in range(10)]
    for number, name in enumerate(names):
        corpora.write_megatron(folder.path / name, np.arange(4000) + number, lengths=[2] * 2000)
    paths = [f"{folder.url}/{name}.bin" for name in names] if by_name else f"{folder.url}/web"
    corpora.stream_of(Source("web", paths, storage_options=NO_HEDGES))
    assert len(folder.proxy.take_records()) <= most * len(names) + (2 if by_name else 17)

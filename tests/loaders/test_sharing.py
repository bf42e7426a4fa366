"""`shared_stream`: one rank opens the corpus for all."""

import shutil
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch.distributed as dist

from pipeline_data import (
    ExchangeError,
    Exclude,
    PipelineLoader,
    Recipe,
    Source,
    TokenFileError,
    TokenStream,
    shared_stream,
)
from pipeline_data.cli.main import main
from pipeline_data.corpus.source_files import SourceFiles
from pipeline_data.loaders import sharing
from tests.corpora import documents, write_megatron, write_npy
from tests.ranks.world import topology_of


def recipe_in(folder):
    def add_one(row):  # which cannot be pickled
        row.tokens[:] += 1

    sources = [
        Source("windows", folder / "1.bin", transforms=[add_one], validation_tokens=300),
        Source("whole", folder / "0.bin", packing="whole", overlong="drop"),
        Source("mixed", folder / "0.bin", shuffle="documents", transforms=[Exclude([3])]),
    ]
    return Recipe(sources, seq_len=16, global_batch_size=8, eot_token_id=0)


@pytest.fixture
def folder(tmp_path):
    for number in range(2):
        write_megatron(tmp_path / f"web/{number}", documents(2000, number))
    return tmp_path / "web"


def load(folders):
    """Whether this rank has opened a file."""
    recipe = recipe_in(folders[dist.get_rank()])
    with (
        mock.patch.object(SourceFiles, "open", autospec=True, side_effect=SourceFiles.open) as spy,
        mock.patch.object(
            SourceFiles, "document_ends", autospec=True, side_effect=SourceFiles.document_ends
        ) as of_ends,
    ):
        stream, options = shared_stream(recipe, balance=True), {"balance": True, "end_step": 3}
        with PipelineLoader(stream, topology_of(pp=2, dp=2), micro_batch_size=1, **options) as own:
            batches = list(own)
    for batch in batches:
        assert (
            batch.targets.tolist()
            == TokenStream(recipe).batch(batch.step, batch.rows).targets.tolist()
        )
    assert shared_stream(recipe, split="validation").split == "validation"
    return spy.called or of_ends.called


def test_only_the_first_rank_opens_files_unless_a_rank_has_its_own(ranks, folder, tmp_path):
    assert ranks.run(load, [folder] * 4) == [True, False, False, False]
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert ranks.run(load, [folder, folder, copy, folder]) == [True, False, True, False]


def load_without_the_side_file(recipe):
    """Only rank 0 has it, as if it were on that node's own disk."""
    index_dir = recipe.sources[0].index_dir
    with mock.patch.object(sharing, "_offer", partial(offer_and_remove, index_dir, sharing._offer)):  # noqa: SLF001
        stream = shared_stream(recipe, retry_seconds=0)
    return dist.get_rank() and stream.batch(0).targets.tolist()


def offer_and_remove(index_dir, offer, *arguments):
    result = offer(*arguments)
    shutil.rmtree(index_dir)
    return result


def test_a_rank_that_lacks_a_side_file_opens_the_files_itself(ranks, tmp_path):
    path = write_npy(tmp_path / "a.npy", documents(2000, 0))
    source = Source("a", path, packing="best_fit", index_dir=tmp_path / "ends")
    recipe = Recipe([source], seq_len=16, global_batch_size=8, eot_token_id=0)
    (tmp_path / "r.toml").write_text(recipe.to_toml())
    assert main(["index", tmp_path / "r.toml"]) == 0
    right = TokenStream(recipe).batch(0).targets.tolist()
    assert ranks.run(load_without_the_side_file, recipe)[1:] == [right] * 3


def differ(folder):
    recipe = replace(recipe_in(folder), seed=dist.get_rank() // 3)
    with pytest.raises(ExchangeError, match="seed"):
        PipelineLoader(shared_stream(recipe), topology_of(dp=4), micro_batch_size=1)


def test_a_rank_with_another_recipe_is_not_overruled(ranks, folder):
    ranks.run(differ, folder)


def fail(folders):
    with pytest.raises((TokenFileError, ExchangeError), match="absent") as caught:
        shared_stream(recipe_in(folders[dist.get_rank()]))
    return caught.type


def test_every_rank_gets_the_error(ranks, folder, tmp_path):
    absent = tmp_path / "absent"
    assert ranks.run(fail, [absent] * 4) == [TokenFileError] * 4
    expected = [ExchangeError, ExchangeError, ExchangeError, TokenFileError]
    assert ranks.run(fail, [folder, folder, folder, absent]) == expected


def call_without_rank_2(folder):
    if dist.get_rank() != 2:
        with pytest.raises(ExchangeError, match="rank 2 did not come.*shared_stream"):
            shared_stream(recipe_in(folder), timeout=2)


def test_a_rank_that_stays_away_is_named(ranks, folder):
    ranks.run(call_without_rank_2, folder)

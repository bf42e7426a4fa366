"""No default trains on prompts. Each refusal's cure is followed."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from pipeline_data import ReadOnceDataset, Recipe, Source, TokenFileError, TokenStream
from tests.corpora import stream_of, write_npy, write_olmo
from tests.corpus.test_masks import MASK, TOKENS, open_instruct

from .support import chats, copy, targets_of, tokenize_chats


def test_a_folder_that_was_copied_without_its_masks(cli):
    answers = tokenize_chats(cli)
    shutil.copytree("out", "copy", ignore=shutil.ignore_patterns("*.loss"))
    for make in (
        lambda: TokenStream(Recipe.from_toml("copy/recipe.toml")),
        lambda: chats("copy"),
        lambda: ReadOnceDataset(["copy/shard-000000"], 8, [1], 0, 1, 0),
    ):
        with pytest.raises(TokenFileError, match=r"wrote one, shard-000000.bin.loss\. Copy that"):
            make()
    assert {p["kind"] for p in cli.json("check", "copy", status=1)["problems"]} == {"mask"}
    with_prompts = targets_of(chats("copy", ignore_loss_mask=True))
    assert with_prompts == targets_of(chats("copy", allow="missing_masks")) != answers
    copy("out/*.loss", "copy")
    assert targets_of(chats("copy")) == answers


@pytest.mark.parametrize("paths", ["links", "links/*.bin", "again", None])
def test_links_to_the_pairs_alone_have_their_masks(cli, paths):
    answers = tokenize_chats(cli)
    for folder, target, start in (("links", "out", "web-"), ("again", "links", "")):
        Path(folder).mkdir()
        for path in (*Path(target).glob("*.bin"), *Path(target).glob("*.idx")):
            Path(folder, start + path.name).symlink_to(".." / path)
    assert targets_of(chats(paths or sorted(Path("again").glob("*.bin")))) == answers


@pytest.mark.parametrize("lost", ["tokenize.json", "*.loss"])
def test_pairs_that_were_renamed_and_left_their_masks(cli, lost):
    answers = tokenize_chats(cli)
    shutil.copytree("out", "new", ignore=shutil.ignore_patterns(lost))
    for path in (*Path("new").glob("*.bin"), *Path("new").glob("*.idx")):
        path.rename(path.with_name(f"sft{path.name[-5:]}"))
    names = sorted(Path("new").glob("*.bin"))
    for paths in ("new/sft*", names):
        with pytest.raises(TokenFileError, match="sft0.bin has no loss mask.*to .*sft0.bin.loss"):
            chats(paths)
    for number, path in enumerate(names):
        shutil.copy(f"out/shard-{number:06}.bin.loss", f"{path}.loss")
    assert targets_of(chats(names)) == answers


def test_a_folder_of_which_one_part_has_masks(cli):
    answers = tokenize_chats(cli, "all/a") + tokenize_chats(cli, "out", first=500)
    copy("out/*.bin", "all/b")
    copy("out/*.idx", "all/b")
    with pytest.raises(TokenFileError, match="all/a/.* has a loss mask, but .*all/b/.* has none"):
        chats("all")
    assert len(chats(["all/a", "all/b"]).files) == len(list(Path("all").glob("*/*.bin")))
    copy("out/*.loss", "all/b")
    assert targets_of(chats("all")) == answers


@pytest.mark.parametrize("split", ["train", "validation"])
def test_validation_paths_without_masks_in_a_source_that_has_them(cli, split):
    tokenize_chats(cli)
    answers = tokenize_chats(cli, "held", first=500)
    copy("held/*.bin", "bare")
    copy("held/*.idx", "bare")
    source = Source("a", "out", validation_paths="bare", packing="whole")
    with pytest.raises(TokenFileError, match="Name it in validation_loss_mask_paths"):
        stream_of(source, seq_len=16, split=split)
    masks = {"validation_paths": "bare", "validation_loss_mask_paths": "held/*.loss"}
    recipe = chats("out", **masks).recipe
    assert targets_of(TokenStream(recipe, split="validation")) == answers


def test_chats_are_not_cut_into_windows(cli):
    answers = tokenize_chats(cli)
    with pytest.raises(TokenFileError, match='holds chats.*packing="whole".*"cut_chats"'):
        chats("out", packing="windows")
    assert chats("out", "cut_chats", packing="windows").batch(0).segment_ids.max() == 0
    assert targets_of(chats("out")) == answers
    assert cli.json("check", "out", "--full")["ok"]


def test_open_instructs_folder_opens_with_its_tokenizer(cli):
    open_instruct(Path("out"))
    Path("out/tokenizer").mkdir()
    for name in ("chat_template.jinja", "tokenizer.json", "merges.txt", "tokenizer.model"):
        Path("out/tokenizer", name).write_text("{{ messages }} and more words")
    stream = stream_of(Source("a", "out", dtype="uint16"), seq_len=2559, global_batch_size=1)
    assert targets_of(stream) == TOKENS[MASK].tolist()


def test_other_writers_chats_are_not_cut_either(cli):
    answers = tokenize_chats(cli)
    Path("out/tokenize.json").unlink()
    tokens = write_olmo(open_instruct(Path("oi")), TOKENS, "uint16", lengths=[16] * 160)
    for paths in ("out", tokens):
        with pytest.raises(TokenFileError, match="holds chats"):
            chats(paths, packing="windows", dtype="uint16" if paths == tokens else None)
    assert targets_of(chats("out")) == answers


@pytest.mark.parametrize("name", ["oi/sft.npy", "elsewhere/token_ids_part_0000.npy"])
def test_open_instructs_tokens_that_have_left_their_mask(cli, name):
    Path("elsewhere").mkdir()
    open_instruct(Path("oi")).rename(name)
    settings = {"seq_len": 2559, "global_batch_size": 1}
    with pytest.raises(TokenFileError, match="has no loss mask.*labels_mask_part_0000.npy"):
        stream_of(Source("a", name, dtype="uint16"), **settings)
    shutil.copy("oi/labels_mask_part_0000.npy", f"{name}.loss")
    assert targets_of(stream_of(Source("a", name, dtype="uint16"), **settings)) == [*TOKENS[MASK]]


def test_masks_for_validation_alone(tmp_path):
    train, held_out = (write_npy(tmp_path / f"{n}.npy", np.tile([n, n, 5, 0], 9)) for n in (1, 2))
    mask = write_npy(tmp_path / "mask.npy", np.tile([0, 0, 1, 1], 9), "uint8")
    source = Source("a", train, validation_paths=held_out, validation_loss_mask_paths=mask)
    with pytest.raises(TokenFileError, match="its paths have none.*loss_mask_paths"):
        stream_of(source, eot_token_id=0)
    assert 1 in stream_of(source, eot_token_id=0, allow="missing_masks").batch(0).targets

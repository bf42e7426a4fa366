"""Megatron's own `pretrain`, on four ranks. One job runs all cases."""

import json
from dataclasses import replace

import numpy as np
import pytest

from pipeline_data import Phase, Recipe, Source, TokenStream
from tests.corpora import documents, write_megatron
from tests.integrations.support import SEQ_LEN, VOCAB_SIZE, torchrun, write_chats

pytestmark = [pytest.mark.slow, pytest.mark.trainer, pytest.mark.timeout(900)]

# Later flags override these. The data's own flags are left at Megatron's defaults.
COMMON = f"""
    --num-layers 4 --hidden-size 16 --num-attention-heads 2 --position-embedding-type rope
    --seq-length {SEQ_LEN} --max-position-embeddings 64 --untie-embeddings-and-output-weights
    --tokenizer-type NullTokenizer --vocab-size {VOCAB_SIZE} --make-vocab-size-divisible-by 32
    --transformer-impl local --distributed-backend gloo --use-cpu-initialization --no-one-logger
    --no-masked-softmax-fusion --no-bias-gelu-fusion --no-bias-dropout-fusion --no-rope-fusion
    --no-gradient-accumulation-fusion --no-persist-layer-norm --init-method-std 0.2
    --attention-dropout 0 --hidden-dropout 0 --optimizer sgd --sgd-momentum 0 --lr 0.3
    --lr-decay-style constant --micro-batch-size 1 --train-iters 4 --eval-interval 2 --eval-iters 9
"""
EIGHT = "--global-batch-size 8"
APART = f"{EIGHT} --dataloader-inter-document-masking"
CHATS = f"{APART} --calculate-per-token-loss"
SAME_WEIGHTS = "--finetune --load {folder}/first"
RESUMED = "--load {folder}/saved --ckpt-step 2 --no-load-rng --no-load-optim"
ALONE = "--global-batch-size 48 --micro-batch-size 12 --calculate-per-token-loss --eval-iters 1 "
ALONE += f"--dataloader-type external --no-create-attention-mask-in-dataloader {SAME_WEIGHTS}"
PP, TP = "--pipeline-model-parallel-size", "--tensor-model-parallel-size"
VIRTUAL = f"{PP} 2 --num-layers-per-virtual-pipeline-stage 1"
SCHEDULE = "--step-batch-size-schedule 0:4,100:8"

# The recipe's folder, the flags, and which provider.
RIGHT = {
    "dp 4": ("chats", f"{CHATS} {SAME_WEIGHTS} --save {{folder}}/saved --save-interval 2"),
    "pp 4": ("chats", f"{CHATS} {SAME_WEIGHTS} {PP} 4 --micro-batch-size 2 --full-validation"),
    "tp 2": ("chats", f"{CHATS} {SAME_WEIGHTS} {TP} 2 --micro-batch-size 4"),
    "cp 2": ("chats", f"{CHATS} {SAME_WEIGHTS} --context-parallel-size 2 --micro-batch-size 2"),
    "cp 2, pp 2": ("chats", f"{CHATS} {SAME_WEIGHTS} --context-parallel-size 2 {PP} 2"),
    "virtual": ("chats", f"{CHATS} {SAME_WEIGHTS} {VIRTUAL} --eval-global-batch-size 4"),
    "sft": ("chats", f"{EIGHT} --sft --mock-data --calculate-per-token-loss {SAME_WEIGHTS}"),
    "resumed": ("chats", f"{CHATS} {RESUMED} {PP} 2 {TP} 2 --eval-micro-batch-size 2"),
    "to the end": ("epoch", f"{CHATS} {SAME_WEIGHTS} {PP} 2"),
    "best fit": ("mixed", f"{CHATS} {SAME_WEIGHTS} {PP} 2 --micro-batch-size 2"),
}
WRONG = {
    "no masking": ("chats", EIGHT, "packs unrelated documents into a row"),
    "mean of means": ("chats", APART, "Add --calculate-per-token-loss"),
    "too long": ("chats", f"{CHATS} --train-iters 99", "asks for 99 steps"),
    "another size": ("chats", f"{CHATS} --global-batch-size 4", "8 rows of 16 tokens, but"),
    "another past": ("reseeded", f"{CHATS} {RESUMED}", "seed was 0 and is now 1"),
    "dense mask": ("windows", f"{EIGHT} --reset-attention-mask", "replace them with"),
    "no ends": ("windows", APART, "nothing in the recipe says where they end"),
    "virtual skip": ("windows", f"{EIGHT} {VIRTUAL} --iterations-to-skip 2", "with skip_steps"),
    "nothing held out": (None, f"{EIGHT} --data-path {{folder}}/a --split 1,0,0", "--eval-iters 0"),
    "ignored ramp": (
        None,
        f"{EIGHT} --data-path {{folder}}/a --rampup-batch-size 4 4 8",
        "ignores --rampup-batch-size",
    ),
}
OWN_FLAGS = f"{SCHEDULE} {PP} 4 --data-path {{folder}}/a --split 9,1 --eod-mask-loss"
CASES = {
    "first": ("windows", f"{EIGHT} --train-iters 1 --save {{folder}}/first --save-interval 1"),
    "chats alone": ("chats", ALONE, "one by one"),
    "epoch alone": ("epoch", ALONE, "one by one"),
    "mixed alone": ("mixed", ALONE, "one by one"),
    **RIGHT,
    **{name: case[:2] for name, case in WRONG.items()},
    "skipped": ("windows", f"{EIGHT} {PP} 4 --iterations-to-skip 2 --eval-iters 1"),
    "flags": (None, f"{OWN_FLAGS} --null-tokenizer-eod-id 0"),
    "other eod": (None, OWN_FLAGS),
    "allowed eod": (None, OWN_FLAGS, "allowing"),
    "two sets": (
        None,
        f"{EIGHT} {PP} 4 --full-validation --multiple-validation-sets --train-data-path "
        "{folder}/a --valid-data-path {folder}/b {folder}/c",
    ),
    "by hand": (
        "windows",
        f"{EIGHT} --eval-global-batch-size 4 --dataloader-type external",
        "by hand",
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    for name in ("chats", "reseeded", "mixed", "windows", "epoch"):
        (folder / name).mkdir()
    write_chats(folder / "chats", max_passes=2)
    write_chats(folder / "epoch", num_rows=3 * 8 + 1)
    write_chats(folder / "reseeded", seed=1)
    for seed, (name, size) in enumerate({"a": 3000, "b": 170, "c": 50}.items()):
        write_megatron(folder / name, documents(size, seed, VOCAB_SIZE))
    windows = Source("windows", folder / "a", validation_tokens=170)
    best_fit = Source("best fit", folder / "b", packing="best_fit", weight=1)
    for name, sources, options in (
        ("windows", [windows], {}),
        ("mixed", [replace(windows, weight=1), best_fit], {"eot_token_id": 0}),
    ):
        recipe = Recipe(sources, seq_len=SEQ_LEN, global_batch_size=8, **options)
        (folder / name / "recipe.toml").write_text(recipe.to_toml())
    return folder


@pytest.fixture(scope="module")
def found(folder):
    """For each case, what each rank has seen or its error."""
    cases = {
        name: {
            "flags": COMMON + flags.format(folder=folder),
            "recipe": recipe and str(folder / recipe),
            "provider": provider[0] if provider else None,
        }
        for name, (recipe, flags, *provider) in CASES.items()
    }
    (folder / "cases.json").write_text(json.dumps(cases))
    torchrun(folder, "tests.integrations.megatron.job", num_ranks=4, timeout=840)
    ranks = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(4)]
    return {name: [own[name] for own in ranks] for name in CASES}


@pytest.mark.parametrize("case", RIGHT)
def test_losses_and_gradients_are_those_of_the_documents_run_one_by_one(found, case):
    ours, alone = found[case][-1], found[f"{RIGHT[case][0]} alone"][-1]
    assert len(ours["losses"]) == (2 if case == "resumed" else 4)
    for name in ("losses", "norms"):
        assert ours[name] == pytest.approx({s: alone[name][s] for s in ours[name]}, rel=1e-4)
    expected = alone["evaluations"][case == "resumed" :]
    assert ours["evaluations"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("case", WRONG)
def test_a_run_that_would_be_wrong_does_not_start(found, case):
    assert all(WRONG[case][2] in error for error in found[case])


def rows_of(stream, steps=None):
    steps = range(stream.num_steps) if steps is None else steps
    return np.concatenate([stream.batch(step).input_ids for step in steps]).tolist()


def test_a_skipped_iteration_skips_its_step_and_every_evaluation_is_the_same(found, folder):
    recipe, seen = Recipe.from_toml(folder / "windows" / "recipe.toml"), found["skipped"][0]
    assert seen["train"] == rows_of(TokenStream(recipe), [0, 2, 3])
    assert seen["validation"] == 2 * rows_of(TokenStream(recipe, split="validation"), [0])


def test_megatrons_own_flags_need_no_recipe_even_with_a_schedule(found, folder):
    tokens = documents(3000, 0, VOCAB_SIZE)
    ends = np.unique([*np.flatnonzero(tokens == 0) + 1, 3000])
    source = Source("a", folder / "a", validation_tokens=3000 - ends[round(0.9 * len(ends)) - 1])
    phases = [Phase(2, global_batch_size=8)]
    recipe = Recipe([source], seq_len=SEQ_LEN, global_batch_size=4, seed=1234, phases=phases)
    seen = found["flags"][0]
    assert seen["train"] == rows_of(TokenStream(recipe), range(4))
    held_out = TokenStream(replace(recipe, global_batch_size=1), split="validation")
    assert seen["validation"] == 3 * rows_of(held_out, range(9))


def test_a_tokenizer_whose_eod_the_files_lack_is_refused_unless_allowed(found):
    assert all('allow=["wrong_delimiter"]' in error for error in found["other eod"])
    assert found["allowed eod"][0]["train"] == found["flags"][0]["train"]


def test_each_of_several_validation_sets_is_read_whole(found):
    rows = [row for row in found["two sets"][0]["validation"] if any(row)]
    second, third = (
        documents(size, seed, VOCAB_SIZE)[: size // SEQ_LEN * SEQ_LEN].reshape(-1, SEQ_LEN).tolist()
        for seed, size in ((1, 170), (2, 50))
    )
    assert rows == 3 * rows[:13]
    assert (sorted(rows[:10]), sorted(rows[10:13])) == (sorted(second), sorted(third))


def test_iterators_made_by_hand_must_fit_the_evaluation(found):
    assert all("each would read other rows" in error for error in found["by hand"])

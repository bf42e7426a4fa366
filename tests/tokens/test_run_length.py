"""The ramp, `step_at`, held-out shares, and a recipe as text."""

import numpy as np
import pytest

from pipeline_data import Phase, Recipe, RecipeError, Source
from tests.corpora import counting_source, stream_of

RAMP = {"start": 2, "increment": 2, "samples": 10}


def test_a_ramp_is_the_phases_that_it_stands_for(tmp_path):
    source = counting_source(tmp_path, "a", [999])
    ramp = stream_of(source, global_batch_size=6, batch_size_ramp=RAMP)
    phases = [Phase(3, global_batch_size=4), Phase(4, global_batch_size=6)]
    by_hand = stream_of(source, global_batch_size=2, phases=phases)
    assert [*map(ramp.batch_size, range(6))] == [2, 2, 2, 4, 6, 6]
    assert ramp.state_at(9) == by_hand.state_at(9)
    assert [ramp.step_at(samples=n) for n in (0, 6, 7, 10, 11, 1e3)] == [0, 3, 4, 4, 5, 169]
    assert ramp.step_at(tokens=41) == 5


def test_skipped_steps_are_not_trained_on(tmp_path):
    source = counting_source(tmp_path, "a", [999], max_passes=1)
    stream = stream_of(source, phases=[Phase(1, skip_steps=5)])
    assert stream.step_at(samples=16) == 2
    with pytest.raises(IndexError, match="max_passes"):
        stream.step_at(tokens=1e9)
    with pytest.raises(TypeError, match="either samples or tokens"):
        stream.step_at()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size_ramp": RAMP | {"increment": 4}}, "cannot get from 2 to"),
        ({"batch_size_ramp": RAMP | {"start": 16}}, "cannot get from 16 to"),
        ({"batch_size_ramp": [2, 2, 10]}, "must have the keys start"),
        ({"batch_size_ramp": RAMP, "phases": [Phase(2, global_batch_size=8)]}, "sets it last at"),
    ],
)
def test_a_ramp_that_cannot_work_is_refused(tmp_path, options, message):
    with pytest.raises(RecipeError, match=message):
        stream_of(counting_source(tmp_path, "a", [99]), **options)


def test_a_share_is_held_out_from_the_end_and_a_source_may_be_for_validation_alone(tmp_path):
    web = counting_source(tmp_path, "web", [70, 30], validation_fraction=0.33)
    only = Source("only", validation_paths=counting_source(tmp_path, "only", [5], 1000).paths)
    train = stream_of(web, only, global_batch_size=16)
    assert (train.num_windows, train.batch(0).targets.max()) == ({"web": 16, "only": 0}, 64)
    targets = stream_of(web, only, split="validation").batch(0).targets
    assert sorted(targets.flat) == [*range(71, 99), *range(1001, 1005)]


def test_held_out_tokens_that_make_no_window_are_a_warning(tmp_path):
    sources = [
        counting_source(tmp_path, n, [99], k, validation_tokens=k) for n, k in [("a", 3), ("b", 9)]
    ]
    with pytest.warns(UserWarning, match="'a' is missing from validation"):
        stream_of(*sources, split="validation")


def test_a_recipe_comes_back_from_its_text(tmp_path):
    recipe = Recipe(
        [
            Source(
                'a.b "é"\x7f', ["x", "s3://b/y*"], weight=0.1, dtype=">u2", validation_fraction=0.03
            ),
            Source(
                "chats",
                "c",
                weight=10**18,
                packing="whole",
                overlong="drop",
                pad_to_multiple=2,
                loss_mask_paths="m",
                index_dir="i",
                storage_options={"region": "x", "anonymous": True},
            ),
            Source("only", validation_paths="v", dtype=np.uint32, boundaries="index"),
        ],
        seq_len=4,
        max_seq_len=8,
        global_batch_size=6,
        seed=-3,
        eot_token_id=0,
        bos_token_id=1,
        batch_size_ramp=RAMP,
        phases=[Phase(9, weights={'a.b "é"\x7f': 1.5}, seq_len=8, skip_steps=1)],
    )
    (tmp_path / "r.toml").write_text(recipe.to_toml())
    assert Recipe.from_toml(tmp_path / "r.toml") == recipe


@pytest.mark.parametrize(
    ("ramp", "final", "steps", "samples"),
    [
        ((16, 16, 5_859_375), 1536, 19_802, 5_859_424),
        ((32, 32, 1000), 1024, 6, 1024),
        ((3, 7, 10_001), 52, 880, 10_039),
        ((1, 1, 3), 2, 3, 3),
    ],
)
def test_a_ramp_ends_where_that_of_megatron_core_0_16_does(tmp_path, ramp, final, steps, samples):
    settings = dict(zip(RAMP, ramp, strict=True))
    source = counting_source(tmp_path, "a", [9])
    stream = stream_of(source, global_batch_size=final, batch_size_ramp=settings)
    assert stream.batch_size(steps - 1) < stream.batch_size(steps) == final
    assert stream.samples_before(steps) == {"a": samples}

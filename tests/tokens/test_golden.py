"""The order and the state are stored formats. No value here may ever change."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest

from pipeline_data import FillInTheMiddle, Phase, Recipe, Source, TokenStream
from tests.corpora import counting_source, first_tokens, write_megatron


@pytest.fixture
def recipe(tmp_path):
    sources = [
        counting_source(tmp_path, "web", [1001, 3, 2500], 0, weight=0.7, validation_tokens=200),
        counting_source(tmp_path, "code", [777], 10_000, weight=0.3, validation_tokens=50),
        counting_source(tmp_path, "math", [90], 20_000, weight=0),
    ]
    phases = [
        Phase(10, global_batch_size=12),
        Phase(20, skip_steps=3),
        Phase(30, weights={"web": 5, "code": 2, "math": 2}, global_batch_size=300),
    ]
    return Recipe(sources, seq_len=8, global_batch_size=6, seed=2026, phases=phases)


def digest(stream, steps):
    return hashlib.sha256(np.array(first_tokens(stream, steps), "<i8").tobytes()).hexdigest()[:16]


def test_the_training_order(recipe):
    stream = TokenStream(recipe)
    assert first_tokens(stream, [0]) == [10344, 1348, 1108, 1228, 2092, 10216]
    assert digest(stream, range(40)) == "7866bec3ac6e4df4"
    assert digest(stream, [10**7, 10**15]) == "7e506bf539530741"


def test_the_validation_order(recipe):
    stream = TokenStream(recipe, split="validation")
    assert first_tokens(stream, [0]) == [3320, 3312, 10751, 3360, 3352, 3336]
    assert digest(stream, range(stream.num_steps)) == "faf5b9df36c21bcb"


def test_a_state_of_format_version_1_loads(recipe):
    history = (
        '{"phases":[{"global_batch_size":6,"skip_steps":0,"start_step":0,"weights":{"code":1383'
        '505805528216396,"web":3228180212899171507}},{"global_batch_size":12,"skip_steps":0,"st'
        'art_step":10},{"global_batch_size":12,"skip_steps":3,"start_step":20},{"global_batch_s'
        'ize":300,"skip_steps":0,"start_step":30,"weights":{"code":2,"math":2,"web":5}}],"seed"'
        ':2026,"seq_len":8,"sources":{"code":{"digests":"PjHvIi7i","files":1,"tokens":727},"mat'
        'h":{"digests":"pC0XM1Tm","files":1,"tokens":90},"web":{"digests":"9nZHhCTdCHkiUwvG32x7'
        'WVJL","files":3,"tokens":3304}},"split":"train"}'
    )
    assert TokenStream(recipe).resume_step({"version": 1, "step": 35, "history": history}) == 35


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "ea75a59d738c1091"),
        ({"packing": "best_fit"}, "cb477b3e105f06ce"),
        ({"packing": "whole", "overlong": "split", "select": range(0, 400, 3)}, "3220eeeca58cf215"),
    ],
)
def test_the_order_of_shuffled_documents(tmp_path, options, expected):
    lengths = [1 + number * number % 23 for number in range(400)]
    path = write_megatron(tmp_path / "a", np.arange(sum(lengths)), lengths=lengths)
    source = Source("a", path, shuffle="documents", validation_tokens=300, **options)
    stream = TokenStream(Recipe([source], seq_len=16, global_batch_size=50, seed=2026))
    inputs = np.array([stream.batch(step).input_ids for step in [*range(9), 10**9]], "<i8")
    assert hashlib.sha256(inputs.tobytes()).hexdigest()[:16] == expected


def test_the_cuts_of_fill_in_the_middle(tmp_path):
    transforms = [FillInTheMiddle(5001, 5002, 5003)]
    source = replace(counting_source(tmp_path, "code", [999]), transforms=transforms)
    stream = TokenStream(Recipe([source], seq_len=16, global_batch_size=50, seed=2026))
    inputs = np.array([stream.batch(step).input_ids for step in (0, 10**9)], "<i8")
    assert hashlib.sha256(inputs.tobytes()).hexdigest()[:16] == "c77163cbb354f1a3"


def test_the_order_of_a_mixture(tmp_path):
    sources = [
        counting_source(tmp_path, "web", [9001], fraction=0.3),
        counting_source(tmp_path, "code/a", [777], 10_000),
        counting_source(tmp_path, "code/b", [500], 20_000, max_passes=2, when_spent="drop"),
    ]
    phases = [Phase(start_tokens=1000, weights={"web": 1, "code": 2}, transition_steps=300)]
    weights = {"web": 0.7, "code": 0.3}
    recipe = Recipe(sources, seq_len=8, global_batch_size=6, weights=weights, phases=phases)
    assert digest(TokenStream(recipe), [*range(0, 400, 3), 10**9]) == "d0e0cb75305381e4"

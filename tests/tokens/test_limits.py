"""Recipes and states that are huge or damaged."""

import json
import pickle
import tracemalloc

import pytest

from pipeline_data import Phase, PipelineLoader, Recipe, RecipeError, Source, StateError, TokenFile
from pipeline_data.errors import TokenFileError
from pipeline_data.tokens import recipe_file
from tests.corpora import counting_source, stream_of

HEAD = "seq_len = 4\nglobal_batch_size = 2\n"
SOURCE = '[[sources]]\nname = "a"\npaths = "a.npy"\n'


@pytest.mark.slow
def test_a_recipe_is_read_to_its_end_or_refused(tmp_path, monkeypatch):
    path = tmp_path / "r.toml"
    path.write_text(f"{HEAD}{SOURCE}#{' ' * 2**26}\n[[phases]]\nstart_step = 7\n")
    assert Recipe.from_toml(path).phases == (Phase(7),)
    monkeypatch.setattr(recipe_file, "_MAX_BYTES", 2**26)
    with pytest.raises(RecipeError, match="more than 64 MiB, the limit"):
        Recipe.from_toml(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{HEAD}seed = {'[' * 5000}{']' * 5000}\n{SOURCE}", "nested too deeply"),
        (
            f"{HEAD}{SOURCE}[[phases]]\nstart_step = 1\nweights{'.a' * 3000} = 1",
            "nested too deeply",
        ),
        (f"{HEAD}seed = {'9' * 5000}\n{SOURCE}", "thousands of digits"),
        (f"{HEAD}seed = 0x{'9' * 5000}\n{SOURCE}", "thousands of digits"),
        (f"{HEAD}{SOURCE}weight = {'9' * 2000}", "at most 1,000 digits"),
        (f'{HEAD}{SOURCE}weight = "{"9" * 5000}"', "must be a number"),
        (HEAD + SOURCE.replace("a.npy", "a\\u0000"), "No file can have the name"),
        (HEAD + SOURCE.replace("a.npy", "~\\u0000/a"), "No file can have the name"),
        (HEAD.replace("= 2", f"= {2**28}") + SOURCE, "at most 16777216"),
    ],
    ids=range(9),
)
def test_a_damaged_recipe_is_a_recipe_error(tmp_path, text, message):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(RecipeError, match=message):
        Recipe.from_toml(tmp_path / "r.toml")


@pytest.mark.parametrize("path", ["a\0b", "a\ud800", "s3://b/\udc80"])
def test_a_name_that_no_file_can_have_is_refused(path):
    with pytest.raises(RecipeError, match="No file can have"):
        Source("a", path)
    with pytest.raises(TokenFileError, match="No file can have"):
        TokenFile(path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: {"history": "[" * 100_000},
        lambda state: {"history": state["history"].replace('{"a":1}', '{"a":0}')},
        lambda state: {"history": state["history"].replace('"seed":0', f'"seed":{"9" * 5000}')},
        lambda state: {"step": 10**5000},
        lambda state: {"version": 10**5000},
    ],
)
def test_a_damaged_state_is_a_state_error(tmp_path, damage):
    stream = stream_of(counting_source(tmp_path, "a", [99]))
    with pytest.raises(StateError, match="damaged"):
        stream.resume_step(stream.state_at(2) | damage(stream.state_at(2)))


def test_absurd_sizes_are_refused_with_their_limit(tmp_path):
    stream = stream_of(counting_source(tmp_path, "a", [99]))
    for name, value in {"prefetch": 10**9, "read_threads": 2**31}.items():
        with pytest.raises(ValueError, match=f"{name} must be at most"):
            PipelineLoader(stream, micro_batch_size=1, **{name: value})


@pytest.mark.slow
def test_a_stream_grows_with_its_recipe_and_not_with_sources_times_phases(tmp_path):
    path = counting_source(tmp_path, "a", [99]).paths

    def sizes(count):
        sources = [Source(f"s{n}", path, weight=int(n < 10), max_passes=1e9) for n in range(count)]
        phases = [
            Phase(step, weights={f"s{10 * step + n}": 1 + n for n in range(10)})
            for step in range(1, count // 10)
        ]
        tracemalloc.start()
        stream = stream_of(*sources, phases=phases)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak, len(pickle.dumps(stream)), len(json.dumps(stream.state_at(count)))

    assert all(large < 5 * small for small, large in zip(sizes(150), sizes(600), strict=True))

import math
import pickle

import numpy as np
import pytest

from pipeline_data import FillInTheMiddle, Phase, Recipe, RecipeError, Source, TokenFileError

TOML = """\
seq_len = 4096  # tokens, à peu près
global_batch_size = 128
eot_token_id = 0
ignore_boundary_targets = true

[[sources]]
name = "web.en"
paths = ["web/*.bin", "/more"]
weight = 0.75
dtype = "uint16"
validation_tokens = 1000000

[[sources]]
name = "code"
paths = "code"
weight = 0.25
max_passes = 2.5

[[phases]]
start_step = 1000
weights = { "web.en" = 1, code = 3 }
"""


def expected(folder):
    web = [folder / "web/*.bin", "/more"]
    return Recipe(
        [
            Source("web.en", web, weight=0.75, dtype=np.uint16, validation_tokens=10**6),
            Source("code", folder / "code", weight=0.25, max_passes=2.5),
        ],
        seq_len=4096,
        global_batch_size=128,
        eot_token_id=0,
        ignore_boundary_targets=True,
        phases=[Phase(1000, weights={"web.en": 1, "code": 3})],
    )


def load(folder, content):
    (folder / "recipe.toml").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    return Recipe.from_toml(folder / "recipe.toml")


@pytest.mark.parametrize(
    "content",
    [
        TOML,
        TOML.encode("utf-8-sig"),
        TOML.encode("utf-16"),
        TOML.encode("cp1252"),
        TOML.replace("\n", "\r\n"),
        TOML.replace("\n", "\r"),
        TOML.replace("1000000", "1e6").replace("= 1000", "= 1_000.0"),
        TOML.replace("4096", '"4096"').replace("0.75", '"0.75"'),
        TOML.replace("uint16", "UInt16"),
        TOML.replace('"web.en" =', "web.en ="),
        TOML.replace('"web/', '"~/web/').replace('paths = "code"', 'paths = "$DATA/code"'),
        TOML.replace('paths = "code"', 'paths = "${DATA}/x/../code/"'),
    ],
    ids=range(12),
)
def test_a_file_as_people_save_it_gives_the_same_recipe(tmp_path, monkeypatch, content):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("DATA", str(tmp_path))
    assert load(tmp_path, content) == expected(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seq_len", "seqlen", "unknown key 'seqlen'. Did you mean 'seq_len'"),
        ("max_passes", "max_pases", r"\[\[sources\]\] 2 .* Did you mean 'max_passes'"),
        ("start_step = 1000", "start_step = 1000\nzzz = 1", "Its keys are start_step, weights"),
        ("max_passes = 2.5", "seed = 1", "move it above the first table"),
        ("global_batch_size = 128", "", "lacks the key 'global_batch_size'"),
        ("[[phases]]", "[phases]", r"write \[\[phases\]\]"),
        ("4096", "4096.5", "seq_len must be an integer, not 4096.5"),
        ("4096", '"4k"', "seq_len must be an integer, not '4k'"),
        ("1000000", "1e30", "must be an integer"),
        ("1000000", "1,000,000", "line 11.*Write numbers like 1_000_000"),
        ('"code"\npaths', "\u201ccode\u201d\npaths", "straight quotes"),
        ('"/more"', r'"C:\data"', "forward slashes"),
        ("= 4096", "=\xa04096", "no-break space"),
        ('"/more"', "3", "must be a path or a list of paths"),
        ('"/more"', '"$NOT_SET_ANYWHERE/x"', r"\$NOT_SET_ANYWHERE, which is not set"),
        ("= true", '= "false"', "must be true or false"),
        ("code = 3", "cod = 3", "weight for 'cod'.* Did you mean 'code'"),
        ("0.25", "nan", "weight of source 'code' must be finite"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, old, new, message):
    with pytest.raises(RecipeError, match=f"^{tmp_path}/recipe.toml: .*{message}"):
        load(tmp_path, TOML.replace(old, new))


def test_a_path_in_a_legacy_code_page_is_refused(tmp_path):
    with pytest.raises(RecipeError, match="Save the file as UTF-8"):
        load(tmp_path, TOML.replace("/more", "/données").encode("cp1252"))


def test_a_missing_recipe_and_a_token_file_in_its_place_are_refused(tmp_path):
    with pytest.raises(RecipeError, match=r"nothing\.toml: It cannot be read"):
        Recipe.from_toml(tmp_path / "nothing.toml")
    with pytest.raises(RecipeError, match="zero bytes"):
        load(tmp_path, np.arange(100).tobytes())


def test_from_dict_takes_what_yaml_and_json_give_and_leaves_it_unchanged(tmp_path):
    source = {"name": "a", "paths": "a", "weight": None, "validation_tokens": "1e6"}
    mapping = {"seq_len": 8.0, "global_batch_size": 2, "seed": None, "sources": (source,)}
    before = pickle.dumps(mapping)
    assert Recipe.from_dict(mapping, base_dir=tmp_path) == Recipe(
        [Source("a", tmp_path / "a", validation_tokens=10**6)], seq_len=8, global_batch_size=2
    )
    assert pickle.dumps(mapping) == before


def recipe(*weights, **options):
    sources = [Source(f"s{n}", "x", weight=weight) for n, weight in enumerate(weights or [None])]
    return Recipe(sources, **{"seq_len": 8, "global_batch_size": 4} | options)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: recipe(1, -1), RecipeError, "'s1' must be finite and at least 0, not -1"),
        (lambda: recipe(math.nan), RecipeError, "not nan"),
        (lambda: recipe(math.inf), RecipeError, "not inf"),
        (lambda: recipe("1"), TypeError, "must be a number"),
        (lambda: recipe(0, 0.0), RecipeError, "All weights are 0"),
        (lambda: recipe(1, None), RecipeError, "'s0' has a weight, but 's1' has none"),
        (lambda: recipe(seq_len=0), RecipeError, "seq_len must be at least 1"),
        (lambda: recipe(seq_len=8.0), TypeError, "seq_len must be an integer"),
        (lambda: recipe(global_batch_size=0), RecipeError, "global_batch_size"),
        (lambda: recipe(eot_token_id=50, vocab_size=50), RecipeError, "vocab_size of 50"),
        (lambda: recipe(bos_token_id=-1), RecipeError, "bos_token_id"),
        (lambda: recipe(phases=[Phase(2), Phase(2)]), RecipeError, "Two phases start at step 2"),
        (lambda: recipe(phases=[{"start_step": 1}]), TypeError, "list of Phase"),
        (lambda: Recipe([], seq_len=1, global_batch_size=1), RecipeError, "at least one source"),
        (
            lambda: Recipe([Source("a", "x")] * 2, seq_len=1, global_batch_size=1),
            RecipeError,
            "Two sources are named 'a'",
        ),
        (lambda: Phase(-1), RecipeError, "start_step"),
        (lambda: Phase(1, weights={"a": 0}), RecipeError, "All weights of the phase at step 1"),
        (lambda: Phase(1, weights=[1]), TypeError, "map names to numbers"),
        (lambda: Phase(1, skip_steps=-1), RecipeError, "skip_steps"),
        (lambda: Source("", "x"), RecipeError, "name of a source"),
        (lambda: Source("a", []), RecipeError, "paths of source 'a' is empty"),
        (lambda: Source("a", ""), RecipeError, "paths of source 'a' is empty"),
        (lambda: Source("a", "x", max_passes=0), RecipeError, "use weight=0"),
        (lambda: Source("a", "x", dtype="float16"), TokenFileError, "integer type"),
        (lambda: Source("a", "x", validation_tokens=5, validation_paths="y"), RecipeError, "both"),
    ],
)
def test_a_recipe_that_contradicts_itself_is_refused_at_once(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_phases_may_be_listed_in_any_order():
    phases = [Phase(9, skip_steps=1), Phase(3, global_batch_size=2)]
    assert recipe(phases=phases) == recipe(phases=phases[::-1])


def test_ignoring_boundaries_that_no_token_marks_is_not_silent():
    with pytest.warns(UserWarning, match="no effect without eot_token_id"):
        recipe(ignore_boundary_targets=True)


def test_a_recipe_with_weights_in_a_phase_can_be_hashed():
    def make():
        phases = [Phase(5, weights={"a": 1})]
        return Recipe([Source("a", "a.npy")], seq_len=4, global_batch_size=2, phases=phases)

    assert len({make(), make()}) == 1


def test_allow_takes_known_words_and_survives_a_file(tmp_path):
    def make(allow):
        return Recipe([Source("a", "a.npy")], seq_len=4, global_batch_size=1, allow=allow)

    (tmp_path / "recipe.toml").write_text(make("leaky_model").to_toml())
    assert Recipe.from_toml(tmp_path / "recipe.toml").allow == ("leaky_model",)
    with pytest.raises(RecipeError, match="Did you mean 'leaky_model'"):
        make(["leaky_models"])


def test_a_tokenizer_that_is_written_out_is_not_taken_for_a_path(tmp_path):
    transform = FillInTheMiddle(1, 2, 3, tokenizer='{"model": {"vocab": {"$this": 0}}}')
    recipe = Recipe([Source("a", "a", transforms=[transform])], seq_len=8, global_batch_size=1)
    (tmp_path / "recipe.toml").write_text(recipe.to_toml())
    assert Recipe.from_toml(tmp_path / "recipe.toml") == recipe

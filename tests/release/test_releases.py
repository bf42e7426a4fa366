"""Programs and stored data of every recorded release still work. A record never changes."""

import json
import pickle
import tomllib
from pathlib import Path

import pytest

from pipeline_data import Recipe, TokenStream

from . import features, interface, stored

RELEASES = {
    path.stem: json.loads(path.read_text()) for path in Path(__file__).parent.glob("*.json")
}
every_release = pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)
# Parameters that have changed on purpose. docs/changelog.md has the upgrade step of each.
BROKEN = {
    "PipelineLoader": ["KEYWORD_ONLY context_layout='zigzag'"],
    "TokenFile": ["KEYWORD_ONLY ignore_loss_mask=False"],
}
# Attributes that a record lists, but whose release said that they were for the package's own use.
OWN_USE = {"TokenStream": ["parts"], "TokenFile": ["stored"]}


def each_of(section):
    entries = [
        pytest.param(kind, entry, id=f"{version}: {kind}")
        for version, release in RELEASES.items()
        for kind, entry in release.get(section, {}).items()
    ]
    return pytest.mark.parametrize(("kind", "entry"), entries)


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(bytes.fromhex(content))


def breaks(old, new):
    """The parameters for which a call that fitted `old` could fail, or mean something else."""
    now = {parameter.split()[1].partition("=")[0]: parameter for parameter in new}
    found = []
    for position, was in enumerate(old):
        is_now = now.pop(was.split()[1].partition("=")[0], "")
        has_moved = was.startswith("POSITIONAL") and new[position : position + 1] != [is_now]
        if has_moved or was not in (is_now, is_now.partition("=")[0]):  # it may gain a default
            found.append(was)
    return found + [added for added in now.values() if "=" not in added and "VAR_" not in added]


@pytest.mark.parametrize(
    ("new", "is_break"),
    [
        (["POSITIONAL a=0", "KEYWORD c=2", "KEYWORD b=1"], False),
        (["POSITIONAL a", "KEYWORD b=2"], True),
        (["POSITIONAL a", "KEYWORD b"], True),
        (["POSITIONAL a"], True),
        (["KEYWORD a", "KEYWORD b=1"], True),
        (["POSITIONAL c=0", "POSITIONAL a=0", "KEYWORD b=1"], True),
        (["POSITIONAL a", "KEYWORD b=1", "KEYWORD c"], True),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(new, is_break):
    assert bool(breaks(["POSITIONAL a", "KEYWORD b=1"], new)) == is_break


def comparable(files):
    """Without what is new in a folder: checksums, origins, and other words in the recipe."""
    manifest = json.loads(bytes.fromhex(files["tokenize.json"]))
    for shard in manifest["shards"]:
        shard.pop("crc32", None)
    recipe = tomllib.loads(bytes.fromhex(files["recipe.toml"]).decode())
    files = {name: content for name, content in files.items() if ".origins." not in name}
    return files | {"tokenize.json": manifest, "recipe.toml": recipe}


@every_release
def test_names_and_signatures_stay(release):
    now = interface.signatures()
    for name, parameters in release["signatures"].items():
        assert name in now
        assert (parameters is None) == (now[name] is None), name
        assert set(breaks(parameters or [], now[name] or [])) <= set(BROKEN.get(name, ())), name


@every_release
def test_bases_attributes_flags_and_json_keys_stay(release, tmp_path):
    members = interface.signatures()
    attributes = {  # an attribute may become a property
        kind: names + [m.partition(".")[2] for m in members if m.startswith(f"{kind}.")]
        for kind, names in interface.attributes(tmp_path).items()
    }
    sections = {
        "bases": interface.bases(),
        "attributes": attributes,
        "flags": interface.flags(),
        "json_keys": interface.json_keys(tmp_path),
    }
    for section, now in sections.items():
        for owner, names in release[section].items():
            assert set(names) <= {*now[owner], *OWN_USE.get(owner, ())}, (section, owner)


@each_of("states")
def test_a_stored_state_goes_on_with_the_same_items(kind, entry, tmp_path):
    value = stored.MAKERS[kind](tmp_path)
    items, _ = stored.items_and_state(value, stored.ITEMS_AFTER, entry["state"])
    assert items == entry["following"] != []


@every_release
@pytest.mark.parametrize("stage", ["stopped", "finished"])
def test_tokenize_goes_on_in_a_stored_folder(release, stage, tmp_path, capsys):
    write(tmp_path / "out", release["tokenize"][stage])
    status, files = stored.tokenize(tmp_path, stored.DOCUMENTS)
    assert status == 0 and "kept from an earlier run" in capsys.readouterr().out
    assert comparable(files) == comparable(release["tokenize"]["finished"])
    assert TokenStream(Recipe.from_toml(tmp_path / "out" / "recipe.toml")).batch(0).targets.any()


@each_of("features")
def test_a_feature_goes_on_from_its_stored_state_and_side_files(kind, entry, tmp_path):
    features.write_files(tmp_path)
    if "ends" in entry:
        write(tmp_path, entry["ends"])
        assert features.index(kind, tmp_path) == []  # it would write a stale one again
    recipe = features.recipe(kind, tmp_path)
    steps, _ = features.steps_and_state(recipe, features.STEPS_AFTER, entry["state"])
    assert steps == entry["following"] != []


@each_of("features")
def test_a_pickled_recipe_is_the_one_that_was_stored(kind, entry):
    loaded = pickle.loads(bytes.fromhex(entry["pickle"]))
    made = features.recipe(kind, features.PICKLED_FOLDER)
    assert (loaded, loaded.to_toml()) == (made, made.to_toml())


@pytest.mark.slow
@each_of("folders")
@pytest.mark.parametrize("stage", ["stopped", "finished"])
def test_tokenize_goes_on_in_a_stored_folder_with_masks(kind, entry, stage, tmp_path, capsys):
    pytest.importorskip("transformers")
    write(tmp_path / "out", entry[stage])
    status, files = features.tokenize(kind, tmp_path)
    assert status == 0 and "kept from an earlier run" in capsys.readouterr().out
    assert comparable(files) == comparable(entry["finished"])
    targets = TokenStream(Recipe.from_toml(tmp_path / "out" / "recipe.toml")).batch(0).targets
    assert (targets == -100).any() and (targets != -100).any()

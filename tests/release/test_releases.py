"""Programs and stored data of every recorded release still work. A record never changes."""

import json
from pathlib import Path

import pytest

from pipeline_data import Recipe, TokenStream

from . import interface, stored

RELEASES = {
    path.stem: json.loads(path.read_text()) for path in Path(__file__).parent.glob("*.json")
}
every_release = pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)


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


@every_release
def test_names_and_signatures_stay(release):
    now = interface.signatures()
    for name, parameters in release["signatures"].items():
        assert name in now
        assert (parameters is None) == (now[name] is None), name
        assert not breaks(parameters or [], now[name] or []), name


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
            assert set(names) <= set(now[owner]), (section, owner)


@pytest.mark.parametrize(
    ("kind", "entry"),
    [
        pytest.param(kind, entry, id=f"{version}: {kind}")
        for version, release in RELEASES.items()
        for kind, entry in release["states"].items()
    ],
)
def test_a_stored_state_goes_on_with_the_same_items(kind, entry, tmp_path):
    value = stored.MAKERS[kind](tmp_path)
    items, _ = stored.items_and_state(value, stored.ITEMS_AFTER, entry["state"])
    assert items == entry["following"] != []


@pytest.mark.parametrize("kind", sorted(RELEASES["0.1.0"]["states"].keys() - {"TransposedLoader"}))
def test_a_run_that_uses_nothing_new_saves_the_first_releases_state(kind, tmp_path):
    """`TransposedLoader` is left out because its state holds bytes that depend on torch."""
    _, state = stored.items_and_state(stored.MAKERS[kind](tmp_path), stored.ITEMS_BEFORE)
    assert state == RELEASES["0.1.0"]["states"][kind]["state"]


@every_release
@pytest.mark.parametrize("stage", ["stopped", "finished"])
def test_tokenize_goes_on_in_a_stored_folder(release, stage, tmp_path, capsys):
    (tmp_path / "out").mkdir()
    for name, content in release["tokenize"][stage].items():
        (tmp_path / "out" / name).write_bytes(bytes.fromhex(content))
    status, files = stored.tokenize(tmp_path, stored.DOCUMENTS)
    assert status == 0 and "kept from an earlier run" in capsys.readouterr().out
    assert files == release["tokenize"]["finished"]
    assert TokenStream(Recipe.from_toml(tmp_path / "out" / "recipe.toml")).batch(0).targets.any()

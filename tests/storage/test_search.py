import glob

from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline_data.storage.paths import LOCAL
from pipeline_data.storage.search import Search

FILES = ["a.bin", ".b.bin", "B.idx", "a/a.bin", "a/b/c.bin", "a/.b/a.bin", ".c/a.bin", "b/a/a"]
PARTS = ["*", "**", "*.bin", ".*", "?", "[ab]*", "[!a]*", "a", "b", ".b", "a.bin", "link", "none"]


def test_a_pattern_matches_what_the_standard_librarys_glob_matches(tmp_path):
    for name in FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "link").symlink_to("a/b")

    @settings(max_examples=400)
    @given(st.lists(st.sampled_from(PARTS), min_size=1, max_size=4))
    def check(parts):
        pattern = "/".join([str(tmp_path), *parts])
        # For "x/**", glob gives "x/" even if that is no folder.
        matches = [p for p in glob.glob(pattern, recursive=True) if LOCAL.kind(p)]
        assert set(Search(LOCAL).matches(pattern)) == {path.rstrip("/") for path in matches}

    check()

"""Which build a node takes. Empty files stand for builds, and patches for other nodes."""

import io
import os
import platform
import sys

import pytest

from pipeline_data import _builds


@pytest.fixture(autouse=True)
def default_settings(monkeypatch):
    for name in ("CC", *_builds.FLAG_VARIABLES, "PIPELINE_DATA_BOUNDSCHECK"):
        monkeypatch.delenv(name, raising=False)


def publish(folder, *, mtime=0, **variables):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        path = _builds.exact_build(folder, "sources")
    path.parent.mkdir()
    path.touch()
    os.utime(path, (mtime, mtime))
    return path


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (platform, "machine", lambda: "riscv64"),
        (platform, "libc_ver", lambda: ("glibc", "2.17")),
        (sys.implementation, "cache_tag", "cpython-399"),
        (sys, "abiflags", "td"),
    ],
)
def test_a_node_of_another_kind_does_not_take_the_build(tmp_path, monkeypatch, owner, name, value):
    path = publish(tmp_path)
    assert _builds.find_build(tmp_path, "sources") == path
    monkeypatch.setattr(owner, name, value)
    assert _builds.find_build(tmp_path, "sources") is None


@pytest.mark.parametrize(("flags", "is_shared"), [("-O2", True), ("-O2 -march=native", False)])
def test_other_processors_share_all_but_native_builds(tmp_path, monkeypatch, flags, is_shared):
    path = publish(tmp_path, CFLAGS=flags)
    assert _builds.find_build(tmp_path, "sources") == path
    monkeypatch.setattr("builtins.open", lambda _: io.StringIO("flags : older"))  # /proc/cpuinfo
    assert _builds.find_build(tmp_path, "sources") == (path if is_shared else None)


@pytest.mark.parametrize("name", ["CC", *_builds.FLAG_VARIABLES, "PIPELINE_DATA_BOUNDSCHECK"])
def test_each_setting_makes_a_build_of_its_own(tmp_path, name):
    assert publish(tmp_path) != publish(tmp_path, **{name: "1"})


def test_the_build_with_the_same_settings_is_taken_and_else_the_newest(tmp_path):
    publish(tmp_path, mtime=2, CC="gcc")
    newest = publish(tmp_path, mtime=3, CC="clang")
    assert _builds.find_build(tmp_path, "sources") == newest
    exact = publish(tmp_path, mtime=1)
    assert _builds.find_build(tmp_path, "sources") == exact


def test_every_source_counts_and_the_litter_of_editors_does_not(clean, monkeypatch):
    monkeypatch.setattr(_builds, "MAIN_SOURCE", clean.main_source)
    folder = clean.main_source.parent
    paths = list(folder.iterdir())
    digests = {_builds.source_digest(_builds.read_sources())}
    (folder / ".#read.pxi").symlink_to("nowhere")
    for name in ("._read.pxi", "read.pxi~", "_kernels.c"):
        (folder / name).touch()
    assert _builds.source_digest(_builds.read_sources()) in digests
    for path in paths:
        path.write_bytes(path.read_bytes() + b"\n")
        digests.add(_builds.source_digest(_builds.read_sources()))
    assert len(digests) == 1 + len(paths)

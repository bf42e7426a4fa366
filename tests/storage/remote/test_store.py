"""Listing, opening and reading, without faults."""

import os
import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline_data import TokenFileError
from pipeline_data.storage import remote
from pipeline_data.storage.paths import LOCAL
from pipeline_data.storage.remote import remote_store
from pipeline_data.storage.search import Search
from pipeline_data.storage.store import Kind
from tests.storage.remote.support import DATA, NO_HEDGES, read
from tools.servers.environment import SECRET_KEY
from tools.servers.messages import error

NAMES = ["web/a.bin", "web/b.bin", "web/.hidden", "web/deep/er/c.bin", "web2/d.bin", "top.bin"]
NAMES += ["run[2]/e.bin", "odd/é 雪+%20#&=?*.bin"]
PATTERNS = ["", "/web", "/web/", "/web/*.bin", "/w*/?.bin", "/**/*.bin", "/run[2]", "/odd/*", "/we"]


@pytest.mark.slow
def test_prefixes_and_globs_follow_the_rules_for_folders(bucket, folder):
    for name in NAMES:
        folder.put(name, name.encode())
    bucket.upload(folder.path)
    bucket.put("web/", b"")  # the marker that a web console leaves
    on_disk = Search(LOCAL)
    for root in (bucket.url, "gs://bucket"):
        store = remote_store(root)
        for pattern in PATTERNS:
            found = Search(store).files(root + pattern)
            expected = on_disk.files(f"{folder.path}{pattern}")
            assert {url.removeprefix(root) for url in found} == {
                path.removeprefix(str(folder.path)) for path in expected
            }
        for name in NAMES:
            assert read(store, f"{root}/{name}", 0) == name.encode()


@pytest.mark.slow
def test_a_listing_of_several_pages(bucket, monkeypatch):
    page = 1000 if "MINIO" in os.environ else 10
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", str(page))
    names = [f"{number:04}.bin" for number in range(2 * page + 1)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda name: bucket.put(f"web/{name}", b"x"), names))
    store = remote_store(bucket.url, NO_HEDGES)
    assert store.list(f"{bucket.url}/web") == dict.fromkeys(names, Kind.FILE)
    assert len(bucket.proxy.take_records()) <= 2 * 3 + 1  # the start is read twice


@pytest.mark.slow
def test_opening_is_one_request_and_a_range_is_one_more(bucket):
    url, store, tally = bucket.put("a"), remote_store(bucket.url, NO_HEDGES), Counter()
    with store.open(url) as file:
        assert (file.size_bytes, file.read(10, 4086)) == (len(DATA), DATA[10:4096])
    assert file.version == bucket.client.head_object(Bucket=bucket.name, Key="a")["ETag"]
    assert store.request(url, file.version, 9000, 10, tally).result() == DATA[9000:9010]
    assert [r.range for r in bucket.proxy.take_records()] == ["bytes=0-4095", "bytes=9000-9009"]
    assert tally == {"requests": 1, "bytes_fetched": 10}


@pytest.mark.slow
def test_what_a_path_names(bucket):
    store = remote_store(bucket.url)
    for key, data in {"web/a": DATA, "empty": b""}.items():
        bucket.put(key, data)
    kinds = {"": Kind.FOLDER, "/web": Kind.FOLDER, "/web/": Kind.FOLDER, "/empty": Kind.FILE}
    kinds |= {"/web/a": Kind.FILE, "/web/a/": None, "/we": None, ".idx": None}
    assert {end: store.kind(bucket.url + end) for end in kinds} == kinds
    assert read(store, f"{bucket.url}/empty", 0) == b""


@pytest.mark.slow
@pytest.mark.skipif("MINIO" in os.environ, reason="MinIO hides one of the two")
def test_a_name_that_is_an_object_and_a_prefix(bucket):
    bucket.put("web/a"), bucket.put("web/a/b")
    with pytest.raises(TokenFileError, match="web/a is both an object and a prefix"):
        remote_store(bucket.url).list(f"{bucket.url}/web")


def test_any_range_is_that_of_the_file(folder, monkeypatch):
    monkeypatch.setattr(remote, "_LARGEST_READ_BYTES", 7000)
    with remote_store(folder.url).open(folder.put("a")) as file:

        @given(st.integers(0, 21_000), st.integers(0, 21_000))
        def check(offset, num_bytes):
            assert file.read(offset, num_bytes) == DATA[offset : offset + num_bytes]

        check()


@pytest.mark.parametrize("scheme", ["s3", "gs", "az", "http"])
def test_each_scheme_from_many_threads(folder, scheme):
    folder.put("a b")
    url = f"{folder.web_url}/a%20b" if scheme == "http" else f"{scheme}://bucket/a b"
    with ThreadPoolExecutor(64) as pool:
        parts = pool.map(lambda at: read(remote_store(url), url, at, 250), range(0, 20_000, 250))
    assert b"".join(parts) == DATA


def test_the_endpoint_in_the_options_wins(folder, monkeypatch):
    folder.put("inner/a")
    for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT", "AWS_ENDPOINT_URL"):
        monkeypatch.setenv(name, folder.proxy.url())
    for url in ("s3://inner/a", "gs://inner/a", "az://inner/a"):
        assert read(remote_store(url, {"endpoint": folder.web_url}), url) == DATA[5000:5100]


@pytest.mark.parametrize("end", ["/", "/*.bin"])
def test_a_web_server_cannot_list(folder, end):
    with pytest.raises(TokenFileError, match="cannot list its files. Name each file"):
        Search(remote_store(folder.web_url)).files(folder.web_url + end)


def test_a_named_file_needs_no_permission_to_list(folder):
    url, store = folder.put("a"), remote_store(folder.url)
    folder.proxy.configure(lambda r: None if r.path == "/bucket/a" else error(403, "AccessDenied"))
    assert (store.kind(url), store.kind(url + ".idx")) == (Kind.FILE, None)
    with pytest.raises(TokenFileError, match="permission is denied"):
        store.list(folder.url)


def test_a_store_is_shared_and_its_pickle_has_no_secret(folder):
    store = remote_store("s3://bucket/a", {"max_requests": 3})
    read(store, folder.put("a"))
    assert store is remote_store("s3://bucket/b", {"max_requests": 3})
    assert store is not remote_store("s3://bucket/a")
    assert store is pickle.loads(pickle.dumps(store))
    assert SECRET_KEY.encode() not in pickle.dumps(store)

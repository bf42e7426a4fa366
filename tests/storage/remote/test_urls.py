import pytest

from pipeline_data import RecipeError, TokenFileError
from pipeline_data.storage.remote import remote_store
from pipeline_data.storage.urls import check_options, is_url, set_secrets_aside, without_secrets
from tests.storage.remote.support import all_that_shows


@pytest.mark.parametrize(
    ("url", "plain"),
    [
        ("https://host/a.bin?X-Amz-Signature=hush&b=c", "https://host/a.bin"),
        ("HTTPS://me:hu@sh@host:9000/a@b.bin?hush#part", "https://host:9000/a@b.bin"),
        ("s3://key:hu/sh@bucket/a", "s3://bucket/a"),
        ("az://box/part-?.bin?sv=1&sig=hush", "az://box/part-?.bin"),
        ("s3://bucket/part-?/lang=en/a@b:c", None),
        ("/local/me:you@there?sig=1", None),
    ],
)
def test_secrets_are_dropped_and_globs_stay(url, plain):
    assert without_secrets(url) == (plain or url)


def test_what_is_a_url():
    assert all(map(is_url, ["s3://b", "https://h/a", "hdfs://h/a"]))
    assert not any(map(is_url, ["s3:/b", "/a/s3://b", "web", None]))


@pytest.mark.parametrize("url", ["hdfs://host/a", "s3:///a", "s3://buck*/a", "ftp://me:hush@h/a"])
def test_a_url_that_cannot_be_read(url):
    with pytest.raises(TokenFileError, match="must start with s3://") as caught:
        remote_store(url)
    assert "hush" not in all_that_shows(caught.value)


def test_keys_in_the_url_of_a_bucket_are_refused():
    with pytest.raises(RecipeError, match="^s3://bucket/a is given with keys"):
        set_secrets_aside("s3://key:hush@bucket/a")


def test_a_url_may_be_signed_again_but_its_query_may_not_choose_the_file():
    set_secrets_aside("https://host/get?id=1&se=1&sig=a")
    set_secrets_aside("https://host/get?id=1&se=2&sig=b")
    with pytest.raises(RecipeError, match="two different queries"):
        set_secrets_aside("https://host/get?id=2&se=2&sig=b")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"secret_access_key": "hush"}, "into the environment"),
        ({"token": "hush"}, "into the environment"),
        ({"endpoint_url": "hush"}, "Did you mean 'endpoint'"),
        ({"endpoint": "https://me:hush@host"}, "no keys and no query"),
        ({"endpoint": "https://host?sig=hush"}, "no keys and no query"),
        ({"endpoint": "host:9000"}, "like https://host"),
        ({"region": ["hush"]}, "must be a string"),
        ({"max_requests": 0}, "at least 1"),
        ({"retry_seconds": -1}, "at least 0"),
        ({"stall_seconds": 0}, "above 0"),
        ({"anonymous": "false"}, "true or false"),
        ("hush", "must be a dict"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((RecipeError, TypeError), match=message) as caught:
        check_options(options)
    assert "hush" not in all_that_shows(caught.value)

"""Where credentials come from, that they are renewed, and that they never show."""

import base64
import datetime
import json
import os
import pickle
import re
import ssl

import pytest

from pipeline_data import TokenFileError
from pipeline_data.storage.remote import clients, remote_store
from pipeline_data.storage.urls import SIGNED_URLS_VARIABLE, set_secrets_aside
from tests.storage.remote.support import DATA, all_that_shows, read, s3_client
from tools.servers.backends import Buckets
from tools.servers.messages import Response, error
from tools.servers.proxy import Proxy

pytestmark = pytest.mark.slow

RANGE = DATA[5000:5100]


@pytest.fixture
def no_keys(folder, monkeypatch):
    """The metadata address of each cloud stays the server of `folder`."""
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "DEFAULT_REGION"):
        monkeypatch.delenv(f"AWS_{name}")
    monkeypatch.delenv("GOOGLE_BEARER_TOKEN")
    monkeypatch.delenv("AZURE_STORAGE_TOKEN")
    monkeypatch.setenv("HOME", str(folder.path))


def only_for(pattern):
    def rule(request):
        is_allowed = re.search(pattern, f"{request.target} {request.headers.get('authorization')}")
        return None if is_allowed else error(403, "AccessDenied", Message=request.target)

    return rule


def write_profile(path, key):
    keys = f"aws_access_key_id = {key}\naws_secret_access_key = hush"
    path.write_text(f"[profile lab]\nregion = eu-west-3\n{keys}\n")


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_without_keys_only_a_public_bucket_is_read(folder, no_keys, scheme):
    folder.put("a")
    url = f"{scheme}://bucket/a"
    with pytest.raises(TokenFileError, match='needs credentials, and none were found.*"anonymous"'):
        remote_store(url, {"retry_seconds": 0}).kind(url)
    folder.proxy.configure(only_for(" None$"))
    assert read(remote_store(url, {"anonymous": True}), url) == RANGE


def test_azure_needs_an_account(monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_NAME")
    with pytest.raises(TokenFileError, match='Set "account"'):
        remote_store("az://bucket").kind("az://bucket/a")


def test_a_profile_gives_keys_and_region_and_is_read_again(folder, no_keys, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    url = folder.put("a")
    for key in ("FIRST", "SECOND"):
        write_profile(tmp_path / "config", key)
        folder.proxy.configure(only_for(rf"Credential={key}/\d+/eu-west-3/"))
        assert read(remote_store(url), url) == RANGE


def test_a_profile_in_the_options_wins_over_the_environment(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of-other-keys")
    write_profile(tmp_path / "config", "LAB")
    url = folder.put("a")
    folder.proxy.configure(only_for("Credential=LAB/(?!.*security-token)"))
    assert read(remote_store(url, {"profile": "lab"}), url) == RANGE
    with pytest.raises(TokenFileError, match="no AWS profile named lob"):
        read(remote_store(url, {"profile": "lob", "retry_seconds": 0}), url)


def test_the_keys_of_a_role_are_renewed_before_they_expire(folder, no_keys, monkeypatch):
    monkeypatch.setattr(clients, "_KEY_CHECK_SECONDS", 0)
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{folder.proxy.url()}/role")
    soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=2)
    role = {"SecretAccessKey": "hush", "Token": "hush", "Expiration": soon.isoformat()}

    def rule(request):
        if request.path == "/role":
            return Response(200, body=json.dumps(role).encode())
        return only_for(f"Credential={role['AccessKeyId']}/")(request)

    folder.proxy.configure(rule)
    url = folder.put("a")
    store = remote_store(url, {"hedge_seconds": 1000})
    for role["AccessKeyId"] in ("FIRST", "SECOND"):
        assert read(store, url) == RANGE
    assert not store.tally["retries"]


@pytest.mark.skipif("MINIO" not in os.environ, reason="moto checks no signature")
def test_the_refusals_of_a_real_server(bucket, monkeypatch):
    url = bucket.put("a")
    with pytest.raises(TokenFileError, match="wrong region.*expects us-east-1"):
        read(remote_store(url, {"region": "eu-west-1"}), url)
    with pytest.raises(TokenFileError, match="permission is denied"):
        read(remote_store(url, {"anonymous": True}), url)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(TokenFileError, match="credentials are wrong"):
        read(remote_store(url), url)


def test_a_presigned_url(bucket):
    bucket.put("web/a b=c.bin")
    where = {"Bucket": bucket.name, "Key": "web/a b=c.bin"}
    url = set_secrets_aside(
        s3_client(bucket.proxy.url()).generate_presigned_url("get_object", where)
    )
    assert "?" not in url
    assert remote_store(url).kind(url)
    assert read(remote_store(url), url) == RANGE


def test_a_user_and_a_password_in_a_url(folder):
    folder.put("a")
    folder.proxy.configure(only_for(f"Basic {base64.b64encode(b'me:hu/sh').decode()}"))
    url = set_secrets_aside(f"{folder.web_url}/a".replace("://", "://me:hu%2Fsh@"))
    assert read(remote_store(url), url) == RANGE


@pytest.mark.parametrize("fault", ["forbidden", "missing", "throttle", "reset", "whole", "short"])
def test_no_error_shows_a_signature(folder, fault):
    folder.put("other" if fault == "missing" else "a")
    url = set_secrets_aside(f"{folder.web_url}/a?sig=hush")
    store = remote_store(url, {"retry_seconds": 0})
    folder.proxy.configure(only_for("nobody") if fault == "forbidden" else lambda _: fault)
    with pytest.raises(TokenFileError, match=f"^{url} ") as caught:
        read(store, url)
    assert "hush" not in all_that_shows(caught.value)
    assert b"hush" not in pickle.dumps([store, caught.value])


def test_a_file_of_signed_urls_is_read_again_when_they_expire(folder, tmp_path, monkeypatch):
    monkeypatch.setenv(SIGNED_URLS_VARIABLE, str(tmp_path / "signed"))
    folder.put("web/a")
    url = f"{folder.web_url}/web/a"
    for signed, signature in [(url, "one"), (f"{folder.web_url}/", "two")]:
        (tmp_path / "signed").write_text(f"\ufeff{signed}?sig={signature}\r\n\r\n")
        folder.proxy.configure(only_for(f"sig={signature}"))
        assert read(remote_store(url), url) == RANGE
    folder.proxy.configure(only_for("sig=three"))
    with pytest.raises(TokenFileError, match=f"has expired.*{SIGNED_URLS_VARIABLE}"):
        read(remote_store(url), url)


def test_https_needs_a_certificate_that_is_trusted(folder, tmp_path, monkeypatch):
    import trustme

    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    in_bucket = folder.put("a")
    with Proxy(Buckets(folder.path.parent), tls) as proxy:
        url = f"{proxy.url()}/bucket/a"
        with pytest.raises(TokenFileError, match="its certificate is not trusted"):
            read(remote_store(url, {"retry_seconds": 0}), url)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
        assert read(remote_store(in_bucket, {"endpoint": proxy.url()}), in_bucket) == RANGE
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert read(remote_store(url), url) == RANGE

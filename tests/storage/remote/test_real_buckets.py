"""What the buckets that people have do: they throttle, flicker, and have settings of their own."""

import json
import sys
import threading

import obstore
import pytest

from pipeline_data import TokenFileError
from pipeline_data.storage.remote import remote_store
from tests.storage.remote.support import DATA, NO_HEDGES, all_that_shows, first, read
from tests.storage.remote.test_credentials import no_keys, only_for, write_profile  # noqa: F401
from tests.storage.remote.test_faults import opened
from tools.servers.messages import Response, error
from tools.servers.proxy import AtRandom

pytestmark = [pytest.mark.slow, pytest.mark.timeout(100)]

RANGE = DATA[5000:5100]


def page_of(numbers, token=None):
    times = "<LastModified>2026-01-01T00:00:00.000Z</LastModified>"
    parts = [f"<Contents><Key>web/{n:04}</Key><Size>1</Size>{times}</Contents>" for n in numbers]
    parts += [f"<NextContinuationToken>{token}</NextContinuationToken>"] * bool(token)
    return Response(200, body=f"<ListBucketResult>{''.join(parts)}</ListBucketResult>".encode())


@pytest.mark.parametrize("root", ["s3://bucket", "gs://bucket"])
def test_a_throttled_page_is_asked_for_again_alone(folder, root):
    throttle = AtRandom({"throttle": 0.05})

    def rule(request):
        after = request.query.get("start-after", "web/-1")
        start = int(request.query.get("continuation-token", int(after[4:]) + 1))
        numbers = range(start, min(start + 20, 6000))
        return throttle(request) or page_of(numbers, numbers.stop % 6000)

    folder.proxy.configure(rule)
    assert sorted(remote_store(root).list(f"{root}/web")) == [f"{n:04}" for n in range(6000)]
    assert 300 < len(folder.proxy.take_records()) < 400


@pytest.mark.parametrize("size", [3, 1000])
def test_a_server_that_ignores_the_continuation_token(folder, size):
    folder.proxy.configure(lambda _: page_of(range(size), "next"))
    with pytest.raises(TokenFileError, match="ignores the continuation token"):
        remote_store(folder.url).list(f"{folder.url}/web")


@pytest.mark.parametrize("fault", ["denied", "vanished"])
def test_a_file_that_stays_away_is_an_error_with_its_cause(folder, fault):
    request, tally = opened(folder, retry_seconds=0.3)
    folder.proxy.configure(lambda _: fault)
    with pytest.raises(TokenFileError, match="denied" if fault == "denied" else "does not exist"):
        request(5000).result(30)
    assert tally["retries"] > 1


def test_keys_that_are_renewed_late(folder, no_keys, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    write_profile(tmp_path / "config", "OLD")
    request, _ = opened(folder, profile="lab")
    folder.proxy.configure(only_for("Credential=NEW/"))
    threading.Timer(1.5, write_profile, [tmp_path / "config", "NEW"]).start()
    assert request(5000).result(30) == RANGE


@pytest.mark.parametrize(
    "answer",
    [error(400, "KMS.ThrottlingException"), Response(400, body=b'{"__type":"Throttling"}')],
)
def test_throttling_by_status_400_passes_at_the_start_too(folder, answer):
    folder.proxy.configure(first(2, answer))
    assert read(remote_store(folder.url), folder.put("a")) == RANGE


CHUNKED, PART = {"transfer-encoding": "chunked"}, {"content-range": "bytes 0-4/5"}
CHUNKS = b"5\r\nhello\r\n0\r\n\r\n"


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (Response(200, CHUNKED, CHUNKS), "Content-Encoding: gzip, upload it again"),
        (Response(200, {}, b"hello"), "Content-Encoding: gzip, upload it again"),
        (Response(206, CHUNKED | PART, CHUNKS), "does not send ranges in chunks"),
        (Response(206, PART | {"x-amz-meta-a": "é"}, b"hello"), "metadata that is not ASCII"),
    ],
)
def test_a_fault_that_cannot_pass_is_soon_named(folder, answer, message):
    store = remote_store(folder.url, NO_HEDGES)
    read(store, folder.put("sound"))
    folder.proxy.configure(lambda _: answer)
    with pytest.raises(TokenFileError, match=message):
        read(store, folder.put("a"))
    assert store.tally["retries"] < 10


def first_target(folder, url):
    """Where a request is sent. The server is also the proxy for every other host."""
    targets = []
    folder.proxy.configure(lambda request: targets.append(request.target) or error(403, "No"))
    with pytest.raises(TokenFileError):
        read(remote_store(url, {"retry_seconds": 0}), url)
    return targets[0]


@pytest.mark.parametrize(
    ("style", "target"),
    [("path", "http://r2.invalid/bucket/a"), ("virtual", "http://bucket.r2.invalid/a")],
)
def test_a_profile_gives_the_endpoint_and_the_style(folder, tmp_path, monkeypatch, style, target):
    (tmp_path / "config").write_text(
        f"[default]\nservices = r2\ns3 =\n  addressing_style = {style}\n"
        "[services r2]\ns3 =\n  endpoint_url = http://r2.invalid\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert first_target(folder, "s3://bucket/a") == target


def test_a_directory_bucket_is_known_by_its_name(folder, monkeypatch):
    assert first_target(folder, "https://host.invalid/a") == "host.invalid:443"  # the proxy holds
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert ".s3express-use1-az4." in first_target(folder, "s3://b--use1-az4--x-s3/a")


@pytest.mark.parametrize("end", ["/refs%2Fconvert%2Fparquet/a.bin", "/a%2Bb%3D/c%2b+d=", "/%41"])
def test_a_web_url_is_sent_as_it_is_written(folder, end):
    assert first_target(folder, folder.web_url + end) == f"/bucket{end}"


@pytest.fixture
def google_login(folder, no_keys, tmp_path, monkeypatch):  # noqa: F811
    """A federated login, whose tokens come from the server of `folder`."""
    (tmp_path / "identity").write_text("hush")
    login = {
        "type": "external_account",
        "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/p",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{folder.proxy.url()}/token",
        "credential_source": {"file": str(tmp_path / "identity")},
    }
    (tmp_path / "login.json").write_text(json.dumps(login))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "login.json"))
    folder.put("a")
    return login


def giving_tokens(needed):
    def rule(request):
        token = {"access_token": "OWN", "expires_in": 3600}
        token |= {"accessToken": "BORROWED", "expireTime": "2100-01-01T00:00:00Z"}
        if request.method == "POST":  # whose body must not be taken for the next request
            return Response(200, {"connection": "close"}, json.dumps(token).encode())
        return only_for(f"Bearer {needed}")(request)

    return rule


def test_googles_federated_login(folder, google_login):
    folder.proxy.configure(giving_tokens("OWN"))
    assert read(remote_store("gs://bucket"), "gs://bucket/a") == RANGE


def test_googles_impersonated_login(folder, google_login, tmp_path, monkeypatch):
    account = "https://iamcredentials.googleapis.com/v1/projects/-/serviceAccounts/a@b.invalid"
    monkeypatch.setattr("google.auth.iam._build_iam_endpoint", lambda *_: folder.proxy.url())
    monkeypatch.setattr(
        "google.oauth2.credentials._GOOGLE_OAUTH2_TOKEN_ENDPOINT", google_login["token_url"]
    )
    user = dict.fromkeys(["client_id", "client_secret", "refresh_token"], "hush")
    login = {
        "type": "impersonated_service_account",
        "service_account_impersonation_url": f"{account}:generateAccessToken",
        "source_credentials": user | {"type": "authorized_user"},
    }
    (tmp_path / "login.json").write_text(json.dumps(login))
    folder.proxy.configure(giving_tokens("BORROWED"))
    assert read(remote_store("gs://bucket"), "gs://bucket/a") == RANGE


def test_a_google_login_that_fails_gets_a_cure_that_fits(folder, google_login, monkeypatch):
    folder.proxy.configure(lambda _: Response(400, {"connection": "close"}, b"hush"))
    with pytest.raises(TokenFileError, match="login file was found, but gave no token") as caught:
        read(remote_store("gs://bucket", {"retry_seconds": 0}), "gs://bucket/a")
    assert "hush" not in all_that_shows(caught.value)
    monkeypatch.setitem(sys.modules, "google.auth", None)
    with pytest.raises(TokenFileError, match="pip install 'google-auth"):
        read(remote_store("gs://bucket"), "gs://bucket/a")


def test_an_obstore_whose_wording_is_not_known(monkeypatch):
    monkeypatch.setattr(obstore, "__version__", "0.13.0")
    with pytest.raises(ImportError, match="obstore>=0.12.1,<0.13"):
        remote_store("s3://bucket")

"""What is retried, what is hedged, and what is never data."""

import socket
from collections import Counter

import pytest

from pipeline_data import TokenFileError
from pipeline_data.storage.remote import remote_store
from pipeline_data.storage.store import Kind
from tests.storage.remote.support import DATA, NO_HEDGES, first, read, wait_until
from tools.servers.backends import Buckets
from tools.servers.messages import error
from tools.servers.proxy import FAULTS, AtRandom, Proxy

pytestmark = pytest.mark.slow


def opened(place, **options):
    """A function that requests a range of a new object, and the tally of its requests."""
    url, tally = place.put("a"), Counter()
    store = remote_store(url, {"endpoint": place.proxy.url(), **options})
    with store.open(url) as file:
        place.proxy.take_records()
        return lambda at, size=100: store.request(url, file.version, at, size, tally), tally


def place_for(fault, bucket, folder):
    """Some faults alter the request, whose signature a real server would then refuse."""
    return folder if fault in ("shifted", "whole", "unconditional") else bucket


@pytest.mark.parametrize("fault", FAULTS)
def test_a_passing_fault_is_retried_and_counted(bucket, folder, fault):
    bucket = place_for(fault, bucket, folder)
    stall_seconds = 0.5 if fault in ("stall", "slow") else 30
    request, tally = opened(bucket, stall_seconds=stall_seconds, **NO_HEDGES)
    bucket.proxy.configure(first(1, fault), slow_seconds=1000)
    assert request(5000).result(30) == DATA[5000:5100]
    assert tally["requests"] == tally["retries"] + 1 == len(bucket.proxy.take_records()) >= 2
    assert tally["bytes_fetched"] == 100


def test_of_many_retries_the_first_is_logged(folder, caplog):
    request, tally = opened(folder, **NO_HEDGES)
    folder.proxy.configure(first(3, "throttle"))
    assert request(5000).result(30) == DATA[5000:5100] and tally["retries"] == 3
    assert caplog.messages == ["s3://bucket/a: status 503, SlowDown. Trying again for up to 300 s."]


def test_listing_and_opening_get_past_every_fault(folder):
    urls = [folder.put(f"web/{number}") for number in range(8)]
    store = remote_store(folder.url, {"stall_seconds": 0.2, "hedge_seconds": 0.05})
    store.kind(urls[0])
    folder.proxy.configure(AtRandom(dict.fromkeys(FAULTS, 0.03)), slow_seconds=1000)
    for url in urls:
        assert store.kind(url) is Kind.FILE
        assert read(store, url, 4000, 200) == DATA[4000:4200]
    assert len(store.list(f"{folder.url}/web")) == len(urls)
    assert store.tally["retries"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("throttle", 'status 503, SlowDown.* lower "max_requests"'),
        ("short", "an answer of 50 bytes, not 100"),
        ("shifted", "an answer with another range"),
        ("whole", "ignores the range"),
        ("cut", "a broken connection"),
    ],
)
def test_a_lasting_fault_is_an_error(folder, fault, message):
    request, _ = opened(folder, retry_seconds=0.1)
    folder.proxy.configure(lambda _: fault)
    with pytest.raises(TokenFileError, match=f"^s3://bucket/a .*{message}"):
        request(5000).result(30)


def test_a_range_past_the_end_is_not_data(folder):
    request, _ = opened(folder, retry_seconds=0)
    for offset in (len(DATA) - 50, len(DATA)):
        with pytest.raises(TokenFileError):
            request(offset).result(30)


@pytest.mark.parametrize("fault", [None, "unconditional"])
def test_a_replaced_object_is_not_data(bucket, folder, fault):
    bucket = place_for(fault, bucket, folder)
    request, tally = opened(bucket, **NO_HEDGES)
    bucket.put("a", DATA[:5000] + bytes(15_000))
    bucket.proxy.configure(lambda _: fault)
    with pytest.raises(TokenFileError, match="has been replaced since it was opened"):
        request(5000).result(30)
    assert tally["requests"] == 1


@pytest.mark.parametrize("etag", [None, 'W/"weak"'])
def test_a_web_server_without_strong_etags(folder, etag):
    class Server(Buckets):
        async def answer(self, request):
            response = await super().answer(request)
            size = (folder.path / "a").stat().st_size
            response.headers.pop("etag", None)
            response.headers |= {"etag": etag.replace("weak", str(size))} if etag else {}
            return response

    folder.put("a")
    with Proxy(Server(folder.path.parent)) as proxy:
        url = f"{proxy.url()}/bucket/a"
        with remote_store(url).open(url) as file:
            assert file.read(5000, 10) == DATA[5000:5010]
            folder.put("a", DATA[1:])
            with pytest.raises(TokenFileError, match="has been replaced"):
                file.read(5000, 10)


@pytest.mark.parametrize("fault", ["slow", "stall"])
def test_a_slow_request_is_hedged_even_if_its_hedge_is_slow(folder, fault):
    request, tally = opened(folder, stall_seconds=1000, hedge_seconds=0.05)
    folder.proxy.configure(first(2, fault), slow_seconds=1000)
    assert request(5000).result(30) == DATA[5000:5100]
    assert tally["retries"] >= 2


def test_a_store_that_is_slow_for_all_gets_few_hedges(folder):
    request, tally = opened(folder, hedge_seconds=0.05, max_requests=400)
    folder.proxy.configure(delay_seconds=0.6)
    for future in [request(at) for at in range(100)]:
        future.result(30)
    assert tally["retries"] <= 16 + 100 // 10


def test_requests_are_in_flight_together_up_to_the_limit(folder):
    request, _ = opened(folder, max_requests=5, hedge_seconds=0.05)
    folder.proxy.configure(delay_seconds=0.2)
    futures = [request(at, 1) for at in range(15)]
    assert b"".join(future.result(30) for future in futures) == DATA[:15]
    assert max(record.in_flight for record in folder.proxy.take_records()) == 5


def test_a_cancelled_request_is_not_made_and_an_urgent_one_goes_first(folder):
    request, tally = opened(folder, max_requests=1, **NO_HEDGES)
    folder.proxy.configure(first(1, "slow"), slow_seconds=1)
    futures = [request(at, 1) for at in range(3)]
    assert futures[1].cancel()
    wait_until(futures[0].running)
    options = {"endpoint": folder.proxy.url(), "max_requests": 1, **NO_HEDGES}
    read(remote_store(folder.url, options), f"{folder.url}/a", 0)
    futures[2].result(30)
    ranges = [record.range for record in folder.proxy.take_records()]
    assert (ranges, tally["requests"]) == (["bytes=0-0", "bytes=0-4095", "bytes=2-2"], 2)


def test_a_missing_object_and_a_missing_bucket(bucket):
    with pytest.raises(TokenFileError, match="/a does not exist"):
        read(remote_store(bucket.url), f"{bucket.url}/a")
    store = remote_store("s3://nowhere")
    for call in (store.kind, store.list, lambda url: read(store, url)):
        with pytest.raises(TokenFileError, match="there is no bucket named nowhere"):
            call("s3://nowhere/web")


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (error(403, "AccessDenied"), "permission is denied"),
        (error(403, "InvalidAccessKeyId"), "credentials are wrong or expired"),
        (error(400, "ExpiredToken"), "credentials are wrong or expired"),
        (error(301, "PermanentRedirect"), 'wrong region.* Set "region"'),
        (error(400, "AuthorizationHeaderMalformed", Region="eu-west-1"), "expects eu-west-1"),
        (error(403, "RequestTimeTooSkewed"), "this machine's clock"),
    ],
)
def test_a_refusal_has_its_own_message_and_is_not_retried(folder, answer, message):
    folder.proxy.configure(lambda _: answer)
    store = remote_store(folder.url, NO_HEDGES)
    with pytest.raises(TokenFileError, match=message):
        read(store, folder.put("a"))
    assert store.tally["requests"] == 1


def test_a_name_that_cannot_be_requested(folder):
    with pytest.raises(TokenFileError, match="a name that cannot be requested"):
        remote_store(folder.url).kind(f"{folder.url}/a/../b")


@pytest.mark.timeout(60)
def test_a_wrong_endpoint_is_an_error_long_before_retry_seconds():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        store = remote_store("s3://b", {"endpoint": f"http://127.0.0.1:{deaf.getsockname()[1]}"})
        with pytest.raises(TokenFileError, match="cannot be reached.* connection is refused"):
            store.kind("s3://b/a")

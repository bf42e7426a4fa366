import functools
import itertools
import random
import time
import traceback

from tools.servers.environment import ACCESS_KEY, SECRET_KEY

DATA = random.Random(0).randbytes(20_000)
NO_HEDGES = {"hedge_seconds": 1000}  # for tests that count requests on a loaded machine

_numbers = itertools.count()


class Folder:
    url = "s3://bucket"

    def __init__(self, path, proxy):
        self.path, self.proxy, self.web_url = path, proxy, f"{proxy.url()}/bucket"

    def put(self, key, data=DATA):
        (self.path / key).parent.mkdir(parents=True, exist_ok=True)
        (self.path / "new").write_bytes(data)
        (self.path / "new").replace(self.path / key)
        return f"{self.url}/{key}"


class Bucket:
    def __init__(self, port, proxy):
        self.name, self.proxy = f"bucket-{next(_numbers)}", proxy
        self.url, self.client = f"s3://{self.name}", s3_client(f"http://127.0.0.1:{port}")
        self.client.create_bucket(Bucket=self.name)

    def put(self, key, data=DATA):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)
        return f"{self.url}/{key}"

    def upload(self, folder):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(str(path.relative_to(folder)), path.read_bytes())
        return self.url


@functools.cache
def s3_client(endpoint):
    import botocore.config
    import botocore.session

    return botocore.session.Session().create_client(
        "s3",
        endpoint_url=endpoint,
        aws_access_key_id=ACCESS_KEY,
        aws_secret_access_key=SECRET_KEY,
        config=botocore.config.Config(signature_version="s3v4"),
    )


def first(count, fault):
    """The rule that gives a fault to the next `count` requests."""
    faults = iter([fault] * count)
    return lambda request: next(faults, None)


def read(store, url, offset=5000, num_bytes=100):
    with store.open(url) as file:
        return file.read(offset, num_bytes)


def all_that_shows(error):
    """The error with every error that it came from, even those that a traceback leaves out."""
    earlier = error.__cause__ or error.__context__
    return "".join(traceback.format_exception_only(error)) + (
        all_that_shows(earlier) if earlier else ""
    )


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)

"""Every test here has dummy keys, and every address that a client may ask is a server of ours.

The S3 server is moto's. To use a real one, name its program: MINIO=/path/to/minio.
"""

import contextlib
import logging
import os

import pytest

from pipeline_data.storage import urls
from pipeline_data.storage.remote import forget_stores
from tests.storage.remote.support import Bucket, Folder
from tools.servers.backends import Buckets, Forward
from tools.servers.environment import only_loopback
from tools.servers.minio import minio
from tools.servers.proxy import Proxy


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A bucket on the minimal server, whose objects are the files of a folder."""
    root = tmp_path / "buckets"
    (root / "bucket").mkdir(parents=True)
    monkeypatch.setattr(urls, "_secrets", {})
    forget_stores()
    with Proxy(Buckets(root, page_keys=3)) as proxy, only_loopback(proxy.url()):
        yield Folder(root / "bucket", proxy)


@contextlib.contextmanager
def moto():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield server.get_host_and_port()[1]
    server.stop()


@pytest.fixture(scope="package")
def s3_port(tmp_path_factory):
    program = os.environ.get("MINIO")
    with minio(program, tmp_path_factory.mktemp("minio")) if program else moto() as port:
        yield port


@pytest.fixture
def bucket(folder, s3_port, monkeypatch):
    """An empty bucket on the S3 server, behind a proxy."""
    with Proxy(Forward(s3_port)) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url())
        yield Bucket(s3_port, proxy)

"""An environment in which a client of object storage can reach nothing but loopback."""

import contextlib
import os
from collections.abc import Iterator
from unittest import mock

ACCESS_KEY, SECRET_KEY = "dummy-access-key", "dummy-secret-key"

_CLOUD_PREFIXES = ("AWS_", "BOTO_", "GOOGLE_", "GCE_", "AZURE_", "IDENTITY_", "MSI_", "S3_")


@contextlib.contextmanager
def only_loopback(url: str) -> Iterator[None]:
    """Replaces the caller's credentials by dummies, here and in processes started meanwhile.

    A client without keys asks its cloud's metadata address for some. So that address, like every
    default endpoint, becomes `url`, which must be a server of the caller's own.
    """
    host = url.partition("://")[2]
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_CLOUD_PREFIXES) and not name.lower().endswith("_proxy")
    }
    ours = {
        "HTTP_PROXY": url,  # so that a request for any other host comes there too
        "HTTPS_PROXY": url,
        "NO_PROXY": f"127.0.0.1,localhost,{host.partition(':')[0]}",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "AWS_ENDPOINT_URL": url,
        "AWS_METADATA_ENDPOINT": url,  # obstore's name
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": url,  # botocore's
        "GOOGLE_BASE_URL": url,
        "GOOGLE_BEARER_TOKEN": SECRET_KEY,
        "GCE_METADATA_HOST": host,
        "GCE_METADATA_ROOT": host,
        "GCE_METADATA_IP": host,
        "AZURE_STORAGE_ACCOUNT_NAME": "account",
        "AZURE_STORAGE_TOKEN": SECRET_KEY,
        "AZURE_STORAGE_ENDPOINT": url,
        "AZURE_MSI_ENDPOINT": url,
    }
    with mock.patch.dict(os.environ, kept | ours, clear=True):
        yield

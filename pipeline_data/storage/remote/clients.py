"""obstore's clients for a bucket or a web server, and the credentials that they use.

Secrets are held here and in `urls.py` alone. Neither is ever pickled.
"""

import base64
import ipaddress
import os
import re
import threading
import time
import urllib.parse
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from ...errors import TokenFileError
from ..urls import SIGNED_URLS_VARIABLE, Options, Secrets, is_web, secrets_set_aside, split_secrets
from .failures import Cause, Failure
from .google import token_provider

_OBSTORE_RELEASE = "0.12."  # see `failure_of`
_INSTALL = "Run: pip install 'obstore>=0.12.1,<0.13' botocore"

try:
    import botocore.config
    import botocore.session
    import obstore
    from obstore.store import AzureStore, GCSStore, HTTPStore, S3Store
except ImportError as error:
    raise ImportError(f"Object storage needs the extra named remote. {_INSTALL}") from error

Client = S3Store | GCSStore | AzureStore | HTTPStore
Connect = Callable[..., Client]  # it takes a `retry_config`

_KEY_CHECK_SECONDS = 10  # botocore renews keys some minutes before they expire, if it is asked
_RENEWAL_SECONDS = 1  # refused requests look for new credentials at most this often
_REQUEST_SECONDS = 300  # ends a body that trickles too steadily to count as stalled
_PAGE_RETRIES, _PAGE_SECONDS = 10, 30
_AMAZON = re.compile(r"https://s3(\.[\w-]+)?\.amazonaws\.com")


def clients_of(root: str, options: Options) -> "Bucket | _WebServer":
    if not (version := obstore.__version__).startswith(_OBSTORE_RELEASE):
        raise ImportError(
            f"obstore {version} may word its errors in a way that would be misread. {_INSTALL}"
        )
    if is_web(root):
        return _WebServer(root, options)
    return _S3Bucket(root, options) if root.startswith("s3") else Bucket(root, options)


def _settings(options: Options, **more: Any) -> dict[str, Any]:
    timeouts = {
        "read_timeout": timedelta(seconds=options.stall_seconds),
        "timeout": timedelta(seconds=max(_REQUEST_SECONDS, options.stall_seconds)),
    }
    # The pool retries in obstore's place, because it counts retries and knows of short answers.
    return {
        "client_options": {"allow_http": True, **timeouts, **more},
        "retry_config": {"max_retries": 0},
    }


def _given(**values: Any) -> dict[str, Any]:
    """What is left out, obstore takes from the environment."""
    return {name: value for name, value in values.items() if value}


class Bucket:
    """A bucket of Google's or Azure's, for which obstore finds and renews the credentials."""

    def __init__(self, root: str, options: Options) -> None:
        self.root, self.options = root, options
        self.name = root.partition("://")[2]
        self.lock, self.renewed_at = threading.Lock(), -float("inf")
        self.client: Client | None = None
        self.connect: Connect  # which has made `client`
        self._lister: tuple[Client, Client] | None = None  # after the client that it is like

    def find(self, path: str) -> tuple[Client, str]:
        """The client for `path`, and the name by which the client knows it."""
        with self.lock:
            return self.current_client(), path[len(self.root) + 1 :].removesuffix("/")

    def for_listing(self) -> Client:
        """One that makes a failed request again by itself."""
        pauses = {"init_backoff": timedelta(seconds=0.05), "max_backoff": timedelta(seconds=1)}
        most = timedelta(seconds=min(_PAGE_SECONDS, self.options.retry_seconds))
        retries = {"max_retries": _PAGE_RETRIES, "retry_timeout": most, "backoff": pauses}
        with self.lock:
            client = self.current_client()
            if not self._lister or self._lister[0] is not client:
                self._lister = client, self.connect(retry_config=retries)
            return self._lister[1]

    def renew(self, path: str, refused: Client) -> bool:
        """Whether there are other credentials by now than those of a client that was refused."""
        with self.lock:
            if self.client is refused and time.monotonic() > self.renewed_at + _RENEWAL_SECONDS:
                self.client, self.renewed_at = None, time.monotonic()  # which gets a new token
        return False

    def current_client(self) -> Client:
        if self.client is None:
            self.client = self._connect()
        return self.client

    def _connect(self) -> Client:
        options = self.options
        common = _settings(options) | _given(skip_signature=options.anonymous)
        if self.root.startswith("gs"):
            provider = None if options.anonymous else token_provider()
            own = _given(base_url=options.endpoint, credential_provider=provider)
            self.connect = partial(GCSStore, self.name, **common, **own)
        else:
            own = _given(endpoint=options.endpoint, account_name=options.account)
            self.connect = partial(AzureStore, self.name, **common, **own)
        try:
            return self.connect()
        except Exception as error:  # whose text may quote a key that is malformed
            lacks_account = "Account must be specified" in str(error)
        if lacks_account:
            raise TokenFileError(
                f"{self.root} needs the name of its storage account. "
                'Set "account" in storage_options, or AZURE_STORAGE_ACCOUNT_NAME.'
            )
        raise Failure(Cause.NO_KEYS, "those that the environment names cannot be read")


class _S3Bucket(Bucket):
    """botocore finds the keys, because obstore does not know AWS profiles."""

    def __init__(self, root: str, options: Options) -> None:
        super().__init__(root, options)
        self._session: Any = None
        self._keys: Any = None
        self._checked_at = -float("inf")

    def renew(self, path: str, refused: Client) -> bool:
        with self.lock:
            if self.client is refused and time.monotonic() > self.renewed_at + _RENEWAL_SECONDS:
                self._session, self.renewed_at = None, time.monotonic()  # reads the files again
            return self.current_client() is not refused

    def current_client(self) -> Client:
        is_due = self._session is None or time.monotonic() > self._checked_at + _KEY_CHECK_SECONDS
        if is_due or self.client is None:
            keys = self._find_keys()
            if self.client is None or keys != self._keys:
                self.client, self._keys = self._connect_with(keys), keys
            self._checked_at = time.monotonic()
        return self.client

    def _find_keys(self) -> Any:
        try:
            if self._session is None:
                self._session = botocore.session.Session(profile=self.options.profile)
                if address := os.environ.get("AWS_METADATA_ENDPOINT"):  # obstore's name for it
                    self._session.set_config_variable("ec2_metadata_service_endpoint", address)
            self._session.get_scoped_config()  # fails if the profile is unknown
            if self.options.anonymous:
                return None
            if credentials := self._session.get_credentials():
                return credentials.get_frozen_credentials()
            detail = "in the environment, in ~/.aws or from the machine's role"
        except botocore.exceptions.ProfileNotFound as error:
            detail = f"there is no AWS profile named {error.kwargs['profile']}"
        except Exception as error:  # whose text may quote what a credential process has printed
            detail = f"looking for them ended in botocore's {type(error).__name__}"
        self._session = None
        raise Failure(Cause.NO_KEYS, detail)

    def _connect_with(self, keys: Any) -> Client:
        options, variable, environment = self.options, self._session.get_config_variable, os.environ
        region = options.region or environment.get("AWS_REGION") or variable("region")
        config = self._place(region) | _given(
            region=region,
            skip_signature=options.anonymous,
            request_payer=options.requester_pays,
            credential_provider=keys and _provider_of(keys),
        )
        bundle = variable("ca_bundle")
        trusted = _given(root_certificate=bundle and Path(bundle).expanduser().read_bytes())
        self.connect = partial(S3Store, self.name, **config, **_settings(options, **trusted))
        return self.connect()

    def _place(self, region: str | None) -> dict[str, Any]:
        """The endpoint and the style of addressing, as the AWS tools would choose them."""
        endpoint, is_virtual = self.options.endpoint, self.options.virtual_hosted
        if not endpoint:
            unsigned = botocore.config.Config(signature_version=botocore.UNSIGNED)
            meta = self._session.create_client("s3", region, config=unsigned).meta
            endpoint, style = meta.endpoint_url, (meta.config.s3 or {}).get("addressing_style")
            is_named = "AWS_ENDPOINT_URL" in os.environ or "AWS_ENDPOINT_URL_S3" in os.environ
            if _AMAZON.fullmatch(endpoint) and not is_named:
                return _given(
                    virtual_hosted_style_request=is_virtual or style == "virtual",
                    s3_express=self.name.endswith("--x-s3"),  # as every directory bucket's does
                )
            if style == "virtual" and not is_virtual and not _is_address(endpoint):
                endpoint, is_virtual = endpoint.replace("://", f"://{self.name}.", 1), True
        # obstore's `endpoint` would give way to the environment.
        return _given(aws_endpoint_url_s3=endpoint, virtual_hosted_style_request=is_virtual)


def _is_address(url: str) -> bool:
    try:
        return bool(ipaddress.ip_address(urllib.parse.urlsplit(url).hostname or ""))
    except ValueError:
        return False


def _provider_of(keys: Any) -> Callable[[], dict[str, Any]]:
    """Keys that are given in any other way, obstore mixes with a token from the environment."""
    return lambda: {
        "access_key_id": keys.access_key,
        "secret_access_key": keys.secret_key,
        "token": keys.token,
        "expires_at": None,
    }


class _WebServer:
    """Has a client for each signature, because obstore adds a client's query to all requests.

    obstore encodes a name in its own way, but sends a client's URL as it is. So that URL reaches
    as far as the path has escapes.
    """

    def __init__(self, root: str, options: Options) -> None:
        self._root, self._options = root, options
        self._lock = threading.Lock()
        self._listed: dict[str, Secrets] | None = None
        self._clients: dict[tuple[str, Secrets], Client] = {}

    def find(self, path: str) -> tuple[Client, str]:
        with self._lock:
            if self._listed is None:
                self._listed = _read_signed_urls()
            secrets = _secrets_for(path, self._listed)
            base = (
                escaped[0] if (escaped := re.match(r".*%[0-9A-Fa-f]{2}[^/]*", path)) else self._root
            )
            if (base, secrets) not in self._clients:
                self._clients[base, secrets] = self._connect(base, secrets)
            return self._clients[base, secrets], path[len(base) + 1 :]

    def renew(self, path: str, refused: Client) -> bool:
        listed = _read_signed_urls()
        with self._lock:
            if listed != self._listed:
                self._listed, self._clients = listed, {}
        return self.find(path)[0] is not refused

    def _connect(self, base: str, secrets: Secrets) -> Client:
        login = base64.b64encode(urllib.parse.unquote_to_bytes(secrets.user_info)).decode()
        headers = _given(default_headers=login and {"Authorization": f"Basic {login}"})
        url = f"{base}?{secrets.query}".removesuffix("?")
        return HTTPStore(url, **_settings(self._options, **headers))


def _secrets_for(path: str, listed: dict[str, Secrets]) -> Secrets:
    """Those of `path` itself, or else those of the nearest folder above it."""
    ends = [len(path), *(at + 1 for at in reversed(range(len(path))) if path[at] == "/")]
    for known in (listed, secrets_set_aside()):
        for end in ends:
            if secrets := known.get(path[:end]):
                return secrets
    return Secrets("", "")


def _read_signed_urls() -> dict[str, Secrets]:
    if not (name := os.environ.get(SIGNED_URLS_VARIABLE)):
        return {}
    try:
        return dict(map(split_secrets, Path(name).read_text("utf-8-sig").split()))
    except (OSError, ValueError) as error:
        kind = type(error).__name__  # its text has the name, which may be a signed URL by mistake
    raise TokenFileError(
        f"The file that {SIGNED_URLS_VARIABLE} names cannot be read ({kind}). "
        "It must be the path of a text file with one signed URL on each line."
    )

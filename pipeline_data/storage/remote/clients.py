"""obstore's clients for a bucket or a web server, and the credentials that they use.

Secrets are held here and in `urls.py` alone. Neither is ever pickled.
"""

import base64
import os
import threading
import time
import urllib.parse
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from ...errors import TokenFileError
from ..urls import SIGNED_URLS_VARIABLE, Options, Secrets, is_web, secrets_set_aside, split_secrets
from .failures import Cause, Failure

try:
    import botocore.session
    from obstore.store import AzureStore, GCSStore, HTTPStore, S3Store
except ImportError as error:
    raise ImportError(
        "Object storage needs the extra named remote. Run: pip install obstore botocore"
    ) from error

Client = S3Store | GCSStore | AzureStore | HTTPStore

_KEY_CHECK_SECONDS = 10  # botocore renews keys some minutes before they expire, if it is asked
_RENEWAL_SECONDS = 1  # refused requests look for new credentials at most this often
_REQUEST_SECONDS = 300  # ends a body that trickles too steadily to count as stalled


def clients_of(root: str, options: Options) -> "_Bucket | _WebServer":
    if is_web(root):
        return _WebServer(root, options)
    return _S3Bucket(root, options) if root.startswith("s3") else _Bucket(root, options)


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


class _Bucket:
    """A bucket of Google's or Azure's, for which obstore finds and renews the credentials."""

    def __init__(self, root: str, options: Options) -> None:
        self.root, self.options = root, options
        self.name = root.partition("://")[2]
        self.lock = threading.Lock()
        self.client: Client | None = None

    def find(self, path: str) -> tuple[Client, str]:
        """The client for `path`, and the name by which the client knows it."""
        with self.lock:
            return self.current_client(), path[len(self.root) + 1 :].removesuffix("/")

    def renew(self, path: str, refused: Client) -> bool:
        """Whether there are other credentials by now than those of a client that was refused."""
        return False

    def current_client(self) -> Client:
        if self.client is None:
            self.client = self._connect()
        return self.client

    def _connect(self) -> Client:
        options = self.options
        common = _settings(options) | _given(skip_signature=options.anonymous)
        try:
            if self.root.startswith("gs"):
                return GCSStore(self.name, **common, **_given(base_url=options.endpoint))
            place = _given(endpoint=options.endpoint, account_name=options.account)
            return AzureStore(self.name, **common, **place)
        except Exception as error:  # whose text may quote a key that is malformed
            lacks_account = "Account must be specified" in str(error)
        if lacks_account:
            raise TokenFileError(
                f"{self.root} needs the name of its storage account. "
                'Set "account" in storage_options, or AZURE_STORAGE_ACCOUNT_NAME.'
            )
        raise Failure(Cause.NO_KEYS, "those that the environment names cannot be read")


class _S3Bucket(_Bucket):
    """botocore finds the keys, because obstore does not know AWS profiles."""

    def __init__(self, root: str, options: Options) -> None:
        super().__init__(root, options)
        self._session: Any = None
        self._keys: Any = None
        self._checked_at = self._renewed_at = -float("inf")

    def renew(self, path: str, refused: Client) -> bool:
        with self.lock:
            if self.client is refused and time.monotonic() > self._renewed_at + _RENEWAL_SECONDS:
                self._session, self._renewed_at = None, time.monotonic()  # reads the files again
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
        endpoint = (
            options.endpoint
            or environment.get("AWS_ENDPOINT_URL_S3")
            or environment.get("AWS_ENDPOINT_URL")
            or self._session.get_scoped_config().get("endpoint_url")
        )
        config = _given(
            aws_endpoint_url_s3=endpoint,  # `endpoint` would give way to the environment
            region=options.region or environment.get("AWS_REGION") or variable("region"),
            skip_signature=options.anonymous,
            request_payer=options.requester_pays,
            virtual_hosted_style_request=options.virtual_hosted,
            credential_provider=keys and _provider_of(keys),
        )
        bundle = variable("ca_bundle")
        trusted = _given(root_certificate=bundle and Path(bundle).expanduser().read_bytes())
        return S3Store(self.name, **config, **_settings(options, **trusted))


def _provider_of(keys: Any) -> Callable[[], dict[str, Any]]:
    """Keys that are given in any other way, obstore mixes with a token from the environment."""
    return lambda: {
        "access_key_id": keys.access_key,
        "secret_access_key": keys.secret_key,
        "token": keys.token,
        "expires_at": None,
    }


class _WebServer:
    """Has a client for each signature, because obstore adds a client's query to all requests."""

    def __init__(self, root: str, options: Options) -> None:
        self._root, self._options = root, options
        self._lock = threading.Lock()
        self._listed: dict[str, Secrets] | None = None
        self._clients: dict[Secrets, Client] = {}

    def find(self, path: str) -> tuple[Client, str]:
        with self._lock:
            if self._listed is None:
                self._listed = _read_signed_urls()
            secrets = _secrets_for(path, self._listed)
            if secrets not in self._clients:
                self._clients[secrets] = self._connect(secrets)
            return self._clients[secrets], urllib.parse.unquote(path[len(self._root) + 1 :])

    def renew(self, path: str, refused: Client) -> bool:
        listed = _read_signed_urls()
        with self._lock:
            if listed != self._listed:
                self._listed, self._clients = listed, {}
        return self.find(path)[0] is not refused

    def _connect(self, secrets: Secrets) -> Client:
        login = base64.b64encode(urllib.parse.unquote_to_bytes(secrets.user_info)).decode()
        headers = _given(default_headers=login and {"Authorization": f"Basic {login}"})
        url = f"{self._root}?{secrets.query}".removesuffix("?")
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

"""Google's logins that obstore cannot read, such as federated and impersonated ones."""

import importlib
import json
import os
import warnings
from collections.abc import Callable
from datetime import UTC
from pathlib import Path
from typing import Any

from ...errors import TokenFileError
from .failures import Cause, Failure

_KNOWN_TO_OBSTORE = ("service_account", "authorized_user")
_PREFERRED = ("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_BEARER_TOKEN")  # variables that start with these
_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


def token_provider() -> Callable[[], dict[str, Any]] | None:
    """None if obstore can log in by itself."""
    folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    default = f"{folder}/application_default_credentials.json"
    path = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or default
    try:
        kind = json.loads(Path(path).read_bytes())["type"]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    if kind in _KNOWN_TO_OBSTORE or any(name.startswith(_PREFERRED) for name in os.environ):
        return None
    try:
        auth: Any = importlib.import_module("google.auth")
        from google.auth.transport.requests import Request
    except ImportError:
        raise TokenFileError(
            f"{path} is a federated or impersonated login, which needs Google's own library. "
            "Run: pip install 'google-auth[requests]'"
        ) from None

    def provide() -> dict[str, Any]:
        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                # With a scope, this would also ask for the project's name.
                login, _ = auth.load_credentials_from_file(path)
            login = auth.credentials.with_scopes_if_required(login, [_SCOPE])
            login.refresh(Request())
            return {"token": login.token, "expires_at": login.expiry.replace(tzinfo=UTC)}
        except Exception as error:  # whose text may quote a token
            name = type(error).__name__
        raise Failure(Cause.LOGIN_FAILED, name)

    return provide

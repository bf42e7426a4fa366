"""What a failed request means, and the error that the user gets for it.

obstore's own messages show the URL with its signature, and a server's may show a key. So of each,
only a status and a code are ever passed on.
"""

import re
from enum import Enum, auto

from ...errors import TokenFileError
from ..urls import SIGNED_URLS_VARIABLE, Options


class Cause(Enum):
    PASSING = auto()  # throttling, a 5xx, a reset, a stall or a short answer
    UNREACHABLE = auto()
    RANGE_IGNORED = auto()
    PAST_THE_END = auto()
    REPLACED = auto()
    MISSING = auto()
    NO_BUCKET = auto()
    WRONG_REGION = auto()
    NO_KEYS = auto()
    BAD_KEYS = auto()
    FORBIDDEN = auto()
    BAD_NAME = auto()
    REJECTED = auto()


class Failure(Exception):
    """One attempt has failed. `detail` holds no secret."""

    def __init__(self, cause: Cause, detail: str = "") -> None:
        super().__init__(cause, detail)
        self.cause, self.detail = cause, detail

    @property
    def is_refusal(self) -> bool:
        """Other credentials may cure it."""
        return self.cause in (Cause.BAD_KEYS, Cause.FORBIDDEN)


_CAUSE_OF_CODE = {
    **dict.fromkeys(("NoSuchBucket", "ContainerNotFound", "InvalidBucketName"), Cause.NO_BUCKET),
    **dict.fromkeys(
        ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException", "InvalidRegion"),
        Cause.WRONG_REGION,
    ),
    **dict.fromkeys(
        ("InvalidAccessKeyId", "SignatureDoesNotMatch", "AuthenticationFailed"), Cause.BAD_KEYS
    ),
    **dict.fromkeys(
        ("ExpiredToken", "InvalidToken", "InvalidTokenId", "TokenRefreshRequired"), Cause.BAD_KEYS
    ),
    "RequestTimeout": Cause.PASSING,
    "RequestTimeTooSkewed": Cause.REJECTED,
}
_CAUSE_OF_STATUS = {
    401: Cause.BAD_KEYS,
    403: Cause.FORBIDDEN,
    404: Cause.MISSING,
    408: Cause.PASSING,
    412: Cause.REPLACED,
    416: Cause.PAST_THE_END,
    429: Cause.PASSING,
}
# For failures that have no status: what obstore says, what that means, and what we say.
_SIGNS = (
    ("redirect without LOCATION", Cause.WRONG_REGION, "status 301"),
    ("non-partial response|Range request not supported", Cause.RANGE_IGNORED, "range ignored"),
    ("Could not parse path|Encountered object with invalid path", Cause.BAD_NAME, ""),
    ("InvalidCertificate", Cause.UNREACHABLE, "its certificate is not trusted"),
    ("dns error", Cause.UNREACHABLE, "its host's name is not known"),
    ("ConnectionRefused", Cause.UNREACHABLE, "the connection is refused"),
    ("kind: Connect,", Cause.UNREACHABLE, "no connection can be made"),
    ("TimedOut", Cause.PASSING, "the server stopped answering"),
    (r"Requested \d+\.\.\d+, got", Cause.PASSING, "an answer with another range"),
    ("HTTP error", Cause.PASSING, "a broken connection"),
)

_WHERE_KEYS_GO = {
    "s3": "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE.",
    "gs": "Set GOOGLE_APPLICATION_CREDENTIALS, or run: gcloud auth application-default login.",
    "az": "Set AZURE_STORAGE_ACCOUNT_KEY, or AZURE_STORAGE_SAS_KEY.",
}
_WHERE_SIGNATURES_GO = (
    "If the URL must be signed, its signature is missing or has expired. A signature is not passed "
    f"on to other processes: list signed URLs in a file, and name it in {SIGNED_URLS_VARIABLE}."
)


def failure_of(error: Exception) -> Failure:
    """obstore has few classes of errors, so the cause is found in the text."""
    if isinstance(error, Failure):
        return error
    text = str(error)
    if re.search("performing token request|getting token response", text):
        return Failure(Cause.NO_KEYS, "no token was given out")
    if status := re.search(r"non-2xx status code: (\d+)", text):
        number, code = int(status[1]), re.search(r"<Code>(\w+)</Code>", text)
        cause = _CAUSE_OF_CODE.get(code[1] if code else "") or _CAUSE_OF_STATUS.get(number)
        detail = f"status {number}" + (f", {code[1]}" if code else "")
        if region := re.search(r"<Region>([\w-]+)</Region>", text):
            detail += f"; the server expects {region[1]}" * (cause is Cause.WRONG_REGION)
        return Failure(cause or (Cause.PASSING if number >= 500 else Cause.REJECTED), detail)
    for sign, cause, detail in _SIGNS:
        if re.search(sign, text):
            return Failure(cause, detail)
    return Failure(Cause.PASSING, f"an answer that is not understood ({type(error).__name__})")


def explained(path: str, options: Options, failure: Failure, seconds: float) -> TokenFileError:
    """The error for the last failure of a request that has been tried for `seconds`."""
    scheme, _, rest = path.partition("://")
    bucket, detail = rest.partition("/")[0], failure.detail
    where_keys_go = _WHERE_KEYS_GO.get(scheme, _WHERE_SIGNATURES_GO)
    server = f"The server at {options.endpoint}" if options.endpoint else "Its server"
    match failure.cause:
        case Cause.PASSING:
            text = (
                f"could not be read in {seconds:.0f} s of retries. The last failure: {detail}. "
                'If the store is throttling, lower "max_requests" in storage_options. To outlast '
                'a longer outage, raise "retry_seconds".'
            )
        case Cause.UNREACHABLE:
            text = (
                f"cannot be reached. {server} has been tried for {seconds:.0f} s, and {detail}. "
                'Check the URL, the network, and "endpoint" and "region" in storage_options.'
            )
        case Cause.RANGE_IGNORED:
            text = (
                "is on a server that ignores the range of a request, and sends the whole file. "
                "Use a server that supports ranges, or copy the file to a disk."
            )
        case Cause.REPLACED | Cause.PAST_THE_END:
            text = (
                "has been replaced since it was opened: its ETag or its size has changed. "
                "Restore it, and resume from the last checkpoint."
            )
        case Cause.MISSING:
            text = "does not exist. Check the URL."
        case Cause.NO_BUCKET:
            text = (
                f"cannot be read: there is no bucket named {bucket} ({detail}). Check the name. "
                'Another service than the cloud\'s own needs "endpoint" in storage_options.'
            )
        case Cause.WRONG_REGION:
            text = (
                f"was asked for in the wrong region ({detail}). "
                f'Set "region" in storage_options to that of the bucket {bucket}.'
            )
        case Cause.NO_KEYS:
            text = (
                f"needs credentials, and none were found ({detail}). {where_keys_go} "
                'For a public bucket, set "anonymous" in storage_options.'
            )
        case Cause.BAD_KEYS:
            text = (
                f"cannot be read: the credentials are wrong or expired ({detail}). {where_keys_go}"
            )
        case Cause.FORBIDDEN:
            cure = (
                "Check the URL, and use credentials that may both list the bucket and get objects."
                if scheme in _WHERE_KEYS_GO
                else where_keys_go
            )
            text = f"cannot be accessed: permission is denied ({detail}). {cure}"
        case Cause.BAD_NAME:
            text = (
                'is, or holds, a name that cannot be requested: one with "//", a control '
                'character, or a part that is "." or "..". Correct the URL, or rename the object.'
            )
        case Cause.REJECTED:
            text = (
                f"cannot be read: the server rejects the request ({detail}). "
                "Check the URL, storage_options and this machine's clock."
            )
    return TokenFileError(f"{path} {text}")

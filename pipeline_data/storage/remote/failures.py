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
    NO_LENGTH = auto()
    BAD_METADATA = auto()
    ENDLESS_LISTING = auto()
    UNKNOWN = auto()
    PAST_THE_END = auto()
    REPLACED = auto()
    MISSING = auto()
    NO_BUCKET = auto()
    WRONG_REGION = auto()
    NO_KEYS = auto()
    LOGIN_FAILED = auto()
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
    "RequestTimeTooSkewed": Cause.REJECTED,
}
_PASSING_CODE = re.compile("Throttl|SlowDown|LimitExceeded|TooManyRequests|RequestTimeout")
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
    ("MissingContentLength|NoContentRange", Cause.NO_LENGTH, "an answer without its size"),
    ("contained non UTF-8 characters", Cause.BAD_METADATA, "a header that is not ASCII"),
    ("Could not parse path|Encountered object with invalid path", Cause.BAD_NAME, ""),
    ("InvalidCertificate", Cause.UNREACHABLE, "its certificate is not trusted"),
    ("dns error", Cause.UNREACHABLE, "its host's name is not known"),
    ("ConnectionRefused", Cause.UNREACHABLE, "the connection is refused"),
    ("kind: Connect,", Cause.UNREACHABLE, "no connection can be made"),
    ("TimedOut", Cause.PASSING, "the server stopped answering"),
    (r"Requested \d+\.\.\d+, got", Cause.PASSING, "an answer with another range"),
    ("HTTP error", Cause.PASSING, "a broken connection"),
    ("invalid list response", Cause.PASSING, "a page that is no listing"),
)

_WHERE_KEYS_GO = {
    "s3": "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE.",
    "gs": "Set GOOGLE_APPLICATION_CREDENTIALS, or run: gcloud auth application-default login.",
    "az": "Set AZURE_STORAGE_ACCOUNT_KEY, or AZURE_STORAGE_SAS_KEY.",
}
_GZIP_CURE = "If it is stored with Content-Encoding: gzip, upload it again uncompressed."
_WHERE_SIGNATURES_GO = (
    "If the URL must be signed, its signature is missing or has expired. A signature is not passed "
    f"on to other processes: list signed URLs in a file, and name it in {SIGNED_URLS_VARIABLE}."
)


def failure_of(error: Exception) -> Failure:
    """obstore has few classes of errors, so the cause is found in the text.

    clients.py therefore takes only the versions whose wording the tests have checked.
    """
    if isinstance(error, Failure):
        return error
    text = str(error)
    if login := re.search(r"LOGIN_FAILED: \d+>, '(\w+)'", text):  # ours, which obstore has wrapped
        return Failure(Cause.LOGIN_FAILED, login[1])
    if re.search("performing token request|getting token response", text):
        return Failure(Cause.NO_KEYS, "no token was given out")
    if status := re.search(r"non-2xx status code: (\d+)", text):
        number, code = int(status[1]), re.search(r'(?:<Code>|"__type": ?")([\w.]+)[<"]', text)
        cause = _CAUSE_OF_CODE.get(code[1] if code else "") or _CAUSE_OF_STATUS.get(number)
        if code and _PASSING_CODE.search(code[1]):
            cause = Cause.PASSING
        detail = f"status {number}" + (f", {code[1]}" if code else "")
        if cause is Cause.WRONG_REGION and (
            region := re.search(r"<Region>([\w-]+)</Region>", text)
        ):
            detail += f"; the server expects {region[1]}"
        return Failure(cause or (Cause.PASSING if number >= 500 else Cause.REJECTED), detail)
    for sign, cause, detail in _SIGNS:
        if re.search(sign, text):
            return Failure(cause, detail)
    return Failure(Cause.UNKNOWN, f"an answer that is not understood ({type(error).__name__})")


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
                f"{_GZIP_CURE} Otherwise use a server that supports ranges, or a disk."
            )
        case Cause.NO_LENGTH:
            text = (
                "comes without a Content-Length or a Content-Range, so it cannot be read in parts. "
                f"{_GZIP_CURE} Otherwise use a server or proxy that does not send ranges in chunks."
            )
        case Cause.BAD_METADATA:
            text = (
                "has metadata that is not ASCII, such as a title or a file name in its "
                "Content-Disposition, which obstore cannot read. Remove that from the object."
            )
        case Cause.ENDLESS_LISTING:
            text = (
                "cannot be listed: the server ignores the continuation token, and gives the same "
                "page again and again. Update the server, or name each file."
            )
        case Cause.UNKNOWN:
            text = f"gives {detail}. Check that the URL and the endpoint lead to the right server."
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
        case Cause.LOGIN_FAILED:
            text = (
                f"cannot be read: Google's login file was found, but gave no token ({detail}). To "
                "see why, run: gcloud auth application-default print-access-token"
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

"""How long to wait for a file system that stumbles, and which of its errors may pass."""

import errno
import logging
import time
from collections import Counter

log = logging.getLogger(__name__)

RETRY_SECONDS = 60

# Network file systems and FUSE mounts give these while a server restarts or fails over.
TRANSIENT_ERRORS = frozenset(
    {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.ETIMEDOUT, errno.EBUSY, errno.ENOTCONN}
    | {errno.ECONNABORTED, errno.ECONNRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH}
)

_FIRST_PAUSE_SECONDS = 0.005
_LONGEST_PAUSE_SECONDS = 2


class Backoff:
    """The pauses between the attempts at one operation. Each is twice as long as the last."""

    def __init__(self, retry_seconds: float, tally: Counter[str]) -> None:
        self._retry_seconds, self._tally = retry_seconds, tally
        self._deadline = time.monotonic() + retry_seconds
        self._pause_seconds = _FIRST_PAUSE_SECONDS

    def pause(self, path: str, failure: str) -> bool:
        """Wait for the next attempt. False if the time is up."""
        seconds_left = self._deadline - time.monotonic()
        if seconds_left <= 0:
            return False
        log.warning("%s: %s. Trying again for up to %.0f s.", path, failure, seconds_left)
        self._tally["retries"] += 1
        time.sleep(min(self._pause_seconds, seconds_left))
        self._pause_seconds = min(2 * self._pause_seconds, _LONGEST_PAUSE_SECONDS)
        return True

    def retry_note(self) -> str:
        """Words to add to the last failure's message."""
        return (
            f" It was tried again for {self._retry_seconds:g} s; retry_seconds sets that time."
            * bool(self._retry_seconds)
        )

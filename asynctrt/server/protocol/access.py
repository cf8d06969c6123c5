"""Who may call, and the record of who did."""

import hmac
import time
from typing import Any

from asynctrt.server.logs import access
from asynctrt.server.refusals import Refusal

OPEN = frozenset(("live", "ready"))
"""The operations that need no key."""
GONE = 499
"""The status of a request whose client left."""
_LONGEST = 256


def check_key(key: bytes, authorization: bytes) -> None:
    scheme, _, given = authorization.partition(b" ")
    if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), key):
        raise Refusal(401, "this server needs its key, as 'Authorization: Bearer KEY'")


def log(started: float, status: int, **texts: Any) -> None:
    fields = {name: str(text)[:_LONGEST] for name, text in texts.items() if text}
    took = round(1000 * (time.monotonic() - started), 2)
    access.info("request", extra={"fields": {**fields, "status": status, "ms": took}})

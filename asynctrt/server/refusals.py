"""Errors as a client sees them."""

import logging

from asynctrt import (
    AsyncTRTError,
    DeviceError,
    InputError,
    ModelError,
    OverloadedError,
    PoolClosedError,
    RequestCancelledError,
)

logger = logging.getLogger(__name__)

# gRPC drops a status of over 8 KiB, and escapes a byte as three.
_LONGEST = 2000
_STATUSES = (
    ((InputError, ModelError), 400),
    (OverloadedError, 429),
    (RequestCancelledError, 499),
    ((DeviceError, PoolClosedError), 503),
    (TimeoutError, 504),
    (AsyncTRTError, 500),
)


class Refusal(Exception):
    """The status is HTTP's. gRPC has a code for each."""

    def __init__(self, status: int, message: str) -> None:
        self.status = status
        self.message = message.encode(errors="backslashreplace")[:_LONGEST].decode(errors="ignore")
        super().__init__(self.message)


class Outage(Refusal):
    def __init__(self) -> None:
        super().__init__(503, "the models' process has ended, and is starting again; try again")


class LostAnswer(Refusal):
    """A step has happened, and cannot be answered. A client that sent it again would be misled."""

    def __init__(self, cause: Exception) -> None:
        refusal = refusal_for(cause)
        super().__init__(refusal.status, f"{refusal.message}; its sequence has ended")


def refusal_for(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    for kind, status in _STATUSES:
        if isinstance(error, kind):
            return Refusal(status, str(error) or "the request's timeout has passed")
    logger.error("a request failed inside the server", exc_info=error)
    return Refusal(500, f"the server failed with {type(error).__name__}; its log has the cause")

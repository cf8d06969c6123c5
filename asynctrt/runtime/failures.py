"""Catching errors, and handing them on without what their tracebacks hold."""

import sys
import traceback
from collections.abc import Callable
from typing import Any

from asynctrt.errors import AsyncTRTError


def attempt(work: Callable[..., Any], *arguments: object) -> tuple[Any, Exception | None]:
    """The result of `work`, or its error."""
    try:
        return work(*arguments), None
    except Exception as error:
        failure = error
    try:
        unchain(failure, sys.exc_info()[1])
        return None, failure
    finally:
        del failure  # The error's traceback holds this frame.


def unchain(error: BaseException, handled: BaseException | None) -> None:
    """Cut off the exception that our caller happened to be handling when `error` was raised.

    Python chains the two. The caller's own frames are in that exception, and clearing the frame
    of a suspended coroutine closes it.
    """
    link: BaseException | None = error
    while link is not None and handled is not None:
        if link.__context__ is handled:
            link.__context__ = None
        link = link.__context__


def add_note(error: BaseException, note: str) -> None:
    """Python 3.10 has no notes, but there anyio loads exceptiongroup, which prints them."""
    vars(error).setdefault("__notes__", []).append(note)


def for_caller(error: BaseException) -> AsyncTRTError:
    """An error for one caller alone: a shared one would gather everyone's tracebacks."""
    if isinstance(error, AsyncTRTError):
        own = type(error)(*error.args)
        own.__cause__ = error.__cause__
    else:
        own = AsyncTRTError(f"the request failed unexpectedly: {error!r}")
        own.__cause__ = error
    clear_frames(error)
    return own


def clear_frames(error: BaseException) -> None:
    """Whoever keeps an error must not keep a builder, an engine or a view of a buffer with it."""
    failures = [error]
    for failure in failures:
        traceback.clear_frames(failure.__traceback__)
        earlier = (failure.__cause__, failure.__context__)
        failures += [other for other in earlier if other is not None and other not in failures]

"""TensorRT's log. It reports most failures only as `None` or `False`, and logs the reason."""

import logging
import re
import threading
from collections.abc import Callable
from typing import Any

from asynctrt.errors import (
    AsyncTRTError,
    DeviceError,
    DeviceFullError,
    ModelError,
    ModelTooLargeError,
)

logger = logging.getLogger("asynctrt.tensorrt")

_LEVELS = {"INTERNAL_ERROR": logging.ERROR, "ERROR": logging.ERROR, "WARNING": logging.WARNING}
_NEEDLESS = (
    "has Int64 binding",  # Of every int64 tensor. The pool binds the engine's own dtypes.
    "kSTRIPPED_WEIGHTS_SIZE is queried",  # Of every engine that has its weights.
)
_NOT_MADE = "returned nullptr"  # In the TypeError of a constructor that has failed.
_NO_MEMORY = re.compile("out.?of.?memory", re.IGNORECASE)  # TensorRT has no code for it.
_SHORT_OF_MEMORY: dict[type[AsyncTRTError], type[AsyncTRTError]] = {
    DeviceError: DeviceFullError,
    ModelError: ModelTooLargeError,
}
_MOST_LINES = 20


class _Collected(threading.local):
    lines: list[str] | None = None


_collected = _Collected()


def make_logger(trt: Any) -> Any:
    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)

        def log(self, severity: Any, message: str) -> None:
            level = _LEVELS.get(severity.name, logging.DEBUG)
            if any(text in message for text in _NEEDLESS):
                level = logging.DEBUG
            lines = _collected.lines
            if level == logging.ERROR and lines is not None:
                lines.append(message)
            else:
                logger.log(level, "%s", message)

    return Logger()


def has_logged(text: str) -> bool:
    """Whether an error with this text has come in the `checked` call under way."""
    return any(text in line for line in _collected.lines or ())


def checked(
    error_type: type[AsyncTRTError], problem: str, function: Callable[..., Any], *arguments: object
) -> Any:
    """Call TensorRT. On `None`, `False` or an exception, raise with what it logged meanwhile."""
    lines = _collected.lines = []
    try:
        result = function(*arguments)
    except (RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, TypeError) and _NOT_MADE not in str(error):
            raise
        lines.append(str(error))
        result = None
    finally:
        _collected.lines = None
        # A traceback through this frame must not keep a context or an engine alive.
        del function, arguments
    if result is None or result is False:
        if any(map(_NO_MEMORY.search, lines)):
            error_type = _SHORT_OF_MEMORY.get(error_type, error_type)
        raise error_type("\n  TensorRT: ".join([problem, *lines[:_MOST_LINES]]))
    for line in lines:
        logger.error("%s", line)
    return result

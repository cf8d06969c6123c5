"""How every command prints its result, and how it ends."""

import ast
import json
import logging
import math
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import typer

import asynctrt
from asynctrt.cuda.driver import OR_THE_CPU
from asynctrt.errors import AsyncTRTError

JSON_VERSION = 1
FAILED, INTERRUPTED = 1, 130

# The library's messages name its arguments, and here the user has flags.
_FLAGS: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"\baxes=(\{.*?\)\})": lambda found: _axes_flag(found[1]),
    r"\bbatch_axes=": "--batch-axes",
    r"\baxes=": "--axes",
    r"pass Buckets\(\.\.\., exact=False\)": "pass --inexact",
    r"\bbuckets=False": "--buckets off",
    r"\b(buckets|state)=(?= )": r"--\1",
    r"shapes=\{.*\}": "--min-shapes NAME:AxBxC --max-shapes NAME:AxBxC",
    r"\bshapes=": "--min-shapes and --max-shapes",
    r"\bmax_batch=(?= )": "--max-batch",
    r"\bmax_batch=": "--max-batch ",
    r"\bmemory_limit\b": "--memory-limit",
    r"\b(before|after)=(?![{\w])": r"--\1",
    r"\bplugins=": "--plugin",
    r"\ballow_engine_code=True": "--allow-engine-code",
    re.escape(OR_THE_CPU): "",
    r"\bprecision='fp16'": "--precision fp16",
}


def show(as_json: bool, fields: dict[str, Any], text: str) -> None:
    if as_json:
        print(json.dumps(_finite({"version": JSON_VERSION, **fields}), indent=2))
    else:
        print(_printable(text, sys.stdout.encoding))


def in_flags(message: str) -> str:
    for argument, flag in _FLAGS.items():
        message = re.sub(argument, flag, message)
    return message


def _axes_flag(written: str) -> str:
    try:
        ranges = [f"{name}:{low}:{high}" for name, (low, high) in ast.literal_eval(written).items()]
    except (SyntaxError, ValueError):  # A name has brackets of its own.
        ranges = ["NAME:MIN:MAX"]
    return f"--axes {shlex.quote(','.join(ranges))}"


@contextmanager
def explaining_failure(
    as_json: bool, *, takes_cpu: bool = False, logs: bool = True
) -> Iterator[None]:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("asynctrt")
    if logs:
        logger.addHandler(handler)
    try:
        yield
    except BrokenPipeError:  # The reader has had enough, and Typer ends quietly.
        raise
    except (AsyncTRTError, OSError, MemoryError) as error:
        message = str(error) or "there is not enough memory"
        message = in_flags(
            message.replace("device='cpu'", "--device cpu") if takes_cpu else message
        )
        if as_json:
            show(True, {"error": message, "kind": _public_class(error).__name__}, "")
        print(_printable(f"error: {message}", sys.stderr.encoding), file=sys.stderr)
        raise typer.Exit(FAILED) from None
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
    finally:
        logger.removeHandler(handler)


def _public_class(error: Exception) -> type:
    return next(
        c
        for c in type(error).__mro__
        if c.__module__ == "builtins" or c.__name__ in asynctrt.__all__
    )


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = in_flags(record.getMessage())
        if record.exc_info:
            message += f"\n{self.formatException(record.exc_info)}"
        return _printable(f"{record.levelname.lower()}: {message}", sys.stderr.encoding)


def _printable(text: str, encoding: str | None) -> str:
    """Messages quote models and paths, whose control characters a terminal would obey."""
    text = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
    return text.encode(encoding or "utf-8", "backslashreplace").decode(encoding or "utf-8")


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value

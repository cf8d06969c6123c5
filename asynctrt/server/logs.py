"""The log of all the command's processes. Each record is one line, whatever its text holds."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timezone

news = logging.getLogger("asynctrt.server")
"""What an operator should see at the default level."""
access = logging.getLogger("asynctrt.server.access")
python = logging.getLogger("asynctrt.server.python")
"""What Python models write."""

_AS_WRITTEN = news.name, access.name, python.name
_JSON_VERSION = 1


@dataclass(frozen=True)
class Logs:
    as_json: bool
    level: str
    has_access: bool
    reword: Callable[[str], str]
    """Puts the command's flags in place of the library's arguments."""

    def start(self) -> None:
        """At "info", the pools' own records are left out. They come at "debug"."""
        (handler := logging.StreamHandler()).setFormatter(_Formatter(self))
        level: int = getattr(logging, self.level.upper())
        logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING), force=True)
        logging.getLogger("asynctrt").setLevel(level if level < logging.INFO else logging.NOTSET)
        news.setLevel(level)
        access.setLevel(logging.INFO if self.has_access else logging.CRITICAL)


class _Formatter(logging.Formatter):
    def __init__(self, logs: Logs) -> None:
        super().__init__()
        self._logs = logs

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, timezone.utc)
        time = when.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        fields = getattr(record, "fields", {})
        message = record.getMessage()
        message = message if record.name in _AS_WRITTEN else self._logs.reword(message)
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._logs.as_json:
            own = {"version": _JSON_VERSION, "time": time, "level": record.levelname}
            more = {"traceback": trace} if trace else {}
            return json.dumps({**own, "logger": record.name, "message": message, **fields, **more})
        pairs = (f"{name}={json.dumps(value)}" for name, value in fields.items())
        lines = [" ".join([time, record.levelname, message, *pairs]), *trace.splitlines()]
        return "\n    ".join(map(_printable, lines))


def _printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(own if own.isprintable() else repr(own)[1:-1] for own in text)

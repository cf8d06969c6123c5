"""What a Python model asks of the server: its log, its metrics and its other models."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

from asynctrt.server import logs
from asynctrt.server.processes import link
from asynctrt.server.python.connection import Connection
from asynctrt.server.python.errors import TritonModelException

_NAME = re.compile(r"[a-zA-Z_:][a-zA-Z0-9_:]*")


class Logger:
    class LogLevel(IntEnum):
        INFO, WARNING, ERROR, VERBOSE = logging.INFO, logging.WARNING, logging.ERROR, logging.DEBUG

    INFO, WARNING, ERROR, VERBOSE = LogLevel

    @staticmethod
    def log(message: str, level: int = logging.INFO) -> None:
        logs.python.log(
            level, "%s: %s", Connection.current.arguments["model_instance_name"], message
        )

    @staticmethod
    def log_info(message: str) -> None:
        Logger.log(message)

    @staticmethod
    def log_warn(message: str) -> None:
        Logger.log(message, logging.WARNING)

    @staticmethod
    def log_error(message: str) -> None:
        Logger.log(message, logging.ERROR)

    @staticmethod
    def log_verbose(message: str) -> None:
        Logger.log(message, logging.DEBUG)


class MetricFamily:
    COUNTER, GAUGE, HISTOGRAM = "counter", "gauge", "histogram"

    def __init__(self, name: str, description: str, kind: str) -> None:
        is_ours = name.startswith(("asynctrt_", "nv_inference_"))
        if not _NAME.fullmatch(name) or is_ours or kind not in ("counter", "gauge", "histogram"):
            raise TritonModelException(f"a metric cannot be named {name!r}, or be a {kind!r}")
        self._family = name, str(description), kind

    def Metric(
        self, labels: Mapping[str, str] | None = None, buckets: Sequence[float] = ()
    ) -> "_Metric":
        return _Metric(self._family, dict(sorted((labels or {}).items())), buckets or ())


class _Metric:
    """Instances that give the same labels share one."""

    def __init__(
        self, family: Sequence[str], labels: dict[str, str], buckets: Sequence[float]
    ) -> None:
        if not all(_NAME.fullmatch(name) and type(own) is str for name, own in labels.items()):
            raise TritonModelException(f"a metric's labels are names with strings, not {labels}")
        self._family, self._labels, self._bounds = family, labels, [*map(float, buckets), math.inf]
        if family[2] != MetricFamily.HISTOGRAM:
            self.increment(0)

    def value(self) -> float:
        return float(_ask("metric", self._family, "", self._labels, 0, True))

    def increment(self, value: float) -> None:
        if value < 0 and self._family[2] == MetricFamily.COUNTER:
            raise TritonModelException("a counter cannot fall")
        self._change("", value)

    def set(self, value: float) -> None:
        if self._family[2] != MetricFamily.GAUGE:
            raise TritonModelException("only a gauge can be set")
        self._change("", value, adds=False)

    def observe(self, value: float) -> None:
        for bound in self._bounds:
            self._change("_bucket", value <= bound, le=str(bound).replace("inf", "+Inf"))
        self._change("_count", 1)
        self._change("_sum", value)

    def _change(self, suffix: str, value: float, *, adds: bool = True, **more: str) -> None:
        change = self._family, suffix, self._labels | more, float(value), adds
        Connection.current.call(lambda number: link.Ask(number, "metric", change), lambda _: None)


def get_model_dir() -> str:
    own = Connection.current.arguments
    return f"{own['model_repository']}/{own['model_version']}"


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    return bool(_ask("model_ready", model_name, str(model_version)))


def load_model(model_name: str, config: str = "", files: Mapping[str, bytes] | None = None) -> None:
    _ask("load", model_name, {"config": config, **dict.fromkeys(files or (), "")})


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    _ask("unload", model_name)


def _ask(operation: str, *arguments: Any) -> Any:
    [reply] = Connection.current.replies(lambda number: link.Ask(number, operation, arguments))[1]
    if type(reply) is link.Refused:
        raise TritonModelException(reply.message)
    return reply.result

"""What /metrics has: our names, Triton's names for the same counts, and Python models' own."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import Metric

from asynctrt.prometheus import PoolCollector
from asynctrt.server.models import reports
from asynctrt.server.models.served import ServedModel
from asynctrt.server.refusals import Refusal

_MOST_SERIES = 10_000
_REASONS = {
    "REJECTED": ("timed_out", "overloaded"),
    "CANCELED": ("cancelled",),
    "BACKEND": ("failed",),
    "OTHER": ("invalid",),
}
_DURATIONS = {"request": "success"} | {
    name: name for name in ("queue", "compute_input", "compute_infer", "compute_output")
}


class CustomMetrics:
    """They keep their names exactly, as in Triton, so a counter has no type and no `_total`."""

    def __init__(self) -> None:
        self._families: dict[str, tuple[str, str]] = {}
        self._samples: dict[tuple[str, str, tuple[tuple[str, str], ...]], float] = {}

    def change(
        self, family: Sequence[str], suffix: str, labels: dict[str, str], value: float, adds: bool
    ) -> float:
        name, text, kind = family
        key = name, suffix, tuple(labels.items())
        if key not in self._samples and len(self._samples) >= _MOST_SERIES:
            raise Refusal(429, f"Python models have {_MOST_SERIES:,} metrics already")
        self._families[name] = text, "unknown" if kind == "counter" else kind
        self._samples[key] = value + (self._samples.get(key, 0) if adds else 0)
        return self._samples[key]

    def families(self) -> Iterable[Metric]:
        found = {name: Metric(name, *own) for name, own in self._families.items()}
        for (name, suffix, labels), value in self._samples.items():
            found[name].add_sample(name + suffix, dict(labels), value)
        return found.values()


class _Families:
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def report(models: list[ServedModel], custom: CustomMetrics) -> bytes:
    ours = PoolCollector({(own.name, own.version): own.servable for own in models}).collect()
    everything: Any = _Families([*ours, *_as_tritons(models), *custom.families()])
    (registry := CollectorRegistry(auto_describe=False)).register(everything)
    return generate_latest(registry)


def _as_tritons(models: list[ServedModel]) -> Iterator[Metric]:
    families: dict[str, Metric] = {}

    def add(model: ServedModel, name: str, value: float, **labels: str) -> None:
        name = f"nv_inference_{name}"
        family = families.setdefault(name, Metric(name, "As in Triton.", "unknown"))
        family.add_sample(name, {"model": model.name, "version": model.version, **labels}, value)

    for model in models:
        own, times = model.servable.statistics(), reports.statistics(model)["inference_stats"]
        add(model, "request_success", own.answered)
        for reason, fields in _REASONS.items():
            add(model, "request_failure", sum(getattr(own, n) for n in fields), reason=reason)
        add(model, "count", own.rows)
        add(model, "exec_count", own.batches)
        add(model, "pending_request_count", own.queued)
        for name, field in _DURATIONS.items():
            add(model, f"{name}_duration_us", times[field]["ns"] // 1000)
    return iter(families.values())

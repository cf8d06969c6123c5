"""Pools' statistics as Prometheus metrics, named after Triton's where it has the same."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol, TypeAlias, get_args, runtime_checkable

from asynctrt.errors import InputError, pip_install
from asynctrt.pool.health import Health, State
from asynctrt.pool.statistics import Statistics, Timing
from asynctrt.spec import MemoryPlan

try:
    from prometheus_client.core import (
        CounterMetricFamily,
        GaugeMetricFamily,
        HistogramMetricFamily,
        Metric,
    )
    from prometheus_client.registry import Collector
except ImportError as error:
    raise ImportError(
        f"asynctrt.prometheus needs prometheus-client; {pip_install('metrics')}"
    ) from error

__all__ = ["PoolCollector"]

_Model: TypeAlias = tuple[str, ...]
_Buckets: TypeAlias = Iterable[tuple[float, int]]

# Each table has a metric's name, its field of `Statistics`, and its help.
_COUNTERS = (
    ("inference_request_success", "answered", "Requests answered."),
    ("inference_count", "rows", "Rows launched, without padding."),
    ("inference_exec_count", "batches", "Batches launched."),
    ("inference_graph_exec_count", "graph_batches", "Batches whose shapes have a CUDA graph."),
    ("inference_padding_count", "padding_rows", "Rows of padding launched."),
    ("truncated_texts", "truncated", "Texts that were cut to the model's limit."),
    ("model_swaps", "swaps", "Times that the model was swapped."),
)
_GAUGES = (
    ("inference_pending_request_count", "queued", "Requests that wait for a slot."),
    ("inference_running_request_count", "in_flight", "Requests with rows in a slot."),
    ("open_sequences", "open_sequences", "Sequences that have a place for their state."),
    ("waiting_sequences", "waiting_sequences", "Sequences that wait for a place."),
)
_TIMINGS = (
    ("inference_request_duration_seconds", "request_time", "Time from a call to its answer."),
    ("inference_queue_duration_seconds", "queue_time", "A request's wait for a slot."),
    ("inference_compute_input_duration_seconds", "copy_in_time", "Gathering a batch's inputs."),
    ("inference_compute_infer_duration_seconds", "compute_time", "Upload, run and download."),
    ("inference_compute_output_duration_seconds", "copy_out_time", "Splitting a batch's outputs."),
)
# The first three are Triton's, whose REJECTED is a timeout.
_REASONS = {
    "REJECTED": "timed_out",
    "CANCELED": "cancelled",
    "BACKEND": "failed",
    "OVERLOADED": "overloaded",
    "INVALID": "invalid",
}
_STATES = get_args(State)
_BATCH_SIZES = [*(1 << power for power in range(11)), float("inf")]


@runtime_checkable
class _Counted(Protocol):
    """A `Pool`, a `BlockingPool`, or any other model that the server has."""

    @property
    def devices(self) -> tuple[str, ...]: ...

    @property
    def memory(self) -> MemoryPlan: ...

    @property
    def health(self) -> Health: ...

    def statistics(self) -> Statistics: ...


class PoolCollector(Collector):
    """Reports pools by name: `REGISTRY.register(PoolCollector({"resnet50": pool}))`.

    The mapping is read at each scrape, so pools may be added to it and removed later. A key of
    two strings is a name and a version.
    """

    def __init__(self, pools: Mapping[str, _Counted] | Mapping[tuple[str, str], _Counted]) -> None:
        if not isinstance(pools, Mapping) or not all(
            _is_a_key(name) and isinstance(pool, _Counted) for name, pool in pools.items()
        ):
            raise InputError(
                "PoolCollector takes a mapping from names to open pools, such as "
                f"{{'resnet50': pool}}, not {pools!r}"
            )
        self._pools = pools

    def describe(self) -> Iterator[Metric]:
        return _families({})

    def collect(self) -> Iterator[Metric]:
        return _families({_labels(name): pool for name, pool in list(self._pools.items())})


def _families(pools: Mapping[_Model, _Counted]) -> Iterator[Metric]:
    seen = {model: pool.statistics() for model, pool in pools.items()}
    health = {model: pool.health for model, pool in pools.items()}
    for kind, table in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
        for name, field, text in table:
            yield _family(kind, name, text, {(m,): getattr(s, field) for m, s in seen.items()})
    yield _family(
        CounterMetricFamily,
        "inference_request_failure",
        "Requests that were refused, or ended without an answer.",
        {(m, why): getattr(s, field) for m, s in seen.items() for why, field in _REASONS.items()},
        "reason",
    )
    for name, field, text in _TIMINGS:
        timings: dict[_Model, Timing] = {m: getattr(s, field) for m, s in seen.items()}
        yield _histogram(name, text, {m: (t.buckets, t.total) for m, t in timings.items()})
    yield _histogram(
        "inference_batch_size", "Rows in a batch.", {m: _sizes(s) for m, s in seen.items()}
    )
    yield _family(
        GaugeMetricFamily,
        "gpu_memory_used_bytes",
        "GPU memory in the pool's plan, over all its devices.",
        {(m,): p.memory.total * len(p.devices) * (p.devices != ("cpu",)) for m, p in pools.items()},
    )
    yield _family(
        GaugeMetricFamily,
        "pinned_memory_used_bytes",
        "Pinned host memory in the pool's plan.",
        {(m,): p.memory.pinned * p.memory.streams * len(p.devices) for m, p in pools.items()},
    )
    yield _family(
        GaugeMetricFamily,
        "model_ready",
        "1 while the pool can serve.",
        {(m,): bool(h) for m, h in health.items()},
    )
    yield _family(
        GaugeMetricFamily,
        "model_health",
        "1 for the state that the pool is in.",
        {(m, state): h.state == state for m, h in health.items() for state in _STATES},
        "state",
    )


def _family(
    kind: Callable[..., CounterMetricFamily | GaugeMetricFamily],
    name: str,
    text: str,
    values: Mapping[tuple[Any, ...], float],
    *labels: str,
) -> Metric:
    family = kind(f"asynctrt_{name}", text, labels=["model", *labels, "version"])
    for (model, *others), value in values.items():
        family.add_metric([model[0], *others, *model[1:]], float(value))
    return family


def _histogram(name: str, text: str, values: Mapping[_Model, tuple[_Buckets, float]]) -> Metric:
    family = HistogramMetricFamily(f"asynctrt_{name}", text, labels=["model", "version"])
    for model, (buckets, total) in values.items():
        bounds = [(str(float(bound)).replace("inf", "+Inf"), n) for bound, n in buckets]
        family.add_metric(model, bounds, total)
    return family


def _sizes(statistics: Statistics) -> tuple[_Buckets, float]:
    sizes = statistics.batch_sizes.items()
    buckets = [(most, sum(n for rows, n in sizes if rows <= most)) for most in _BATCH_SIZES]
    return buckets, statistics.rows


def _is_a_key(name: object) -> bool:
    return isinstance(name, str) or (type(name) is tuple and list(map(type, name)) == [str, str])


def _labels(name: object) -> _Model:
    """prometheus-client escapes the rest, but a file name's stray byte would fail the scrape."""
    parts = name if isinstance(name, tuple) else [name]
    return tuple(str(own).encode(errors="backslashreplace").decode() for own in parts)

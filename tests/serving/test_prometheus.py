"""The collector, read as Prometheus would read it."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytest.importorskip("prometheus_client")

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import asynctrt
from asynctrt import AsyncTRTError, InputError, OverloadedError
from asynctrt.blocking import open_blocking
from asynctrt.prometheus import PoolCollector
from tests.models import D, rows
from tests.serving.conftest import crash_the_dispatcher
from tests.serving.test_blocking import occupy, open_small


def families(pools):
    registry = CollectorRegistry()
    registry.register(pools if isinstance(pools, PoolCollector) else PoolCollector(pools))
    return list(text_string_to_metric_families(generate_latest(registry).decode()))


def scrape(pools):
    """Each value, by its name less the prefix, its model, and any other label's value."""
    return {
        (name.removeprefix("asynctrt_"), labels.pop("model"), *labels.values()): value
        for family in families(pools)
        for name, labels, value, *_ in family.samples
    }


def test_counts_and_outcomes(gate):
    with open_small(D, max_queue=3) as pool, ThreadPoolExecutor(4) as threads:
        pool.infer(rows(1, 5))
        for _ in range(2):
            with pytest.raises(InputError):
                pool.infer("nonsense")
        with gate:
            for _ in range(3):
                with pytest.raises(TimeoutError):
                    pool.infer(rows(1), timeout=0)
            occupy(pool, threads, 3)
            with pytest.raises(OverloadedError):
                pool.infer(rows(1))
            busy = scrape({"m": pool})
    assert busy["inference_pending_request_count", "m"] == 3
    assert busy["inference_running_request_count", "m"] == 1

    seen = scrape({"m": pool})
    assert seen["inference_request_success_total", "m"] == 5
    assert seen["inference_count_total", "m"] == 9
    assert seen["inference_exec_count_total", "m"] == 3
    failures = {key[2]: n for key, n in seen.items() if key[0] == "inference_request_failure_total"}
    assert failures == {"REJECTED": 3, "CANCELED": 0, "BACKEND": 0, "OVERLOADED": 1, "INVALID": 2}
    sizes = [seen["inference_batch_size_bucket", "m", le] for le in ("1.0", "4.0", "8.0", "+Inf")]
    assert (sizes, seen["inference_batch_size_sum", "m"]) == ([1, 2, 3, 3], 9)


def test_histograms_and_memory_agree_with_the_statistics(device):
    with open_blocking(D, device=device, max_batch=8) as pool:
        for value in range(20):
            pool.infer(rows(value))
        seen, now = scrape({"m": pool}), pool.statistics()
    assert seen["gpu_memory_used_bytes", "m"] == (0 if device == "cpu" else now.memory.total)
    assert seen["inference_graph_exec_count_total", "m"] == (0 if device == "cpu" else 20)
    assert seen["inference_request_duration_seconds_count", "m"] == 20
    for name, timing in {
        "request": now.request_time,
        "queue": now.queue_time,
        "compute_input": now.copy_in_time,
        "compute_infer": now.compute_time,
        "compute_output": now.copy_out_time,
    }.items():
        name = f"inference_{name}_duration_seconds"
        buckets = {float(key[2]): n for key, n in seen.items() if key[0] == f"{name}_bucket"}
        assert buckets == dict(timing.buckets)
        assert list(buckets) == sorted(buckets)
        assert seen[f"{name}_sum", "m"] == timing.total


def test_health(monkeypatch):
    def health():
        seen = scrape({"m": pool})
        states = [key[2] for key, n in seen.items() if key[0] == "model_health" and n]
        return seen["model_ready", "m"], states

    with open_small(D) as pool:
        assert health() == (1, ["ok"])
    assert health() == (0, ["closed"])
    with open_small(D) as pool:
        crash_the_dispatcher(monkeypatch.setattr)
        with pytest.raises(AsyncTRTError):
            pool.infer(rows(1))
        assert health() == (0, ["broken"])


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_pools_of_both_kinds_come_and_go_and_their_names_stay_text():
    odd = 'a"} 1\nup{job="é\\'
    pools = {}
    collector = PoolCollector(pools)
    assert scrape(collector) == {}
    async with asynctrt.open_pool(D, device="cpu") as pool:
        with open_small(D) as blocking:
            await pool.infer(rows(1))
            pools.update({odd: pool, "file\udcff": blocking})
            with ThreadPoolExecutor(1) as thread:
                seen = thread.submit(scrape, collector).result()
    assert {key[1] for key in seen} == {odd, "file\\udcff"}
    assert seen["inference_request_success_total", odd] == 1
    assert seen["inference_request_success_total", "file\\udcff"] == 0


def test_mistakes():
    with open_small(D) as pool:
        for pools in (pool, [pool], {1: pool}, {"m": "model.onnx"}):
            with pytest.raises(InputError, match="mapping from names"):
                PoolCollector(pools)
        registry = CollectorRegistry()
        registry.register(PoolCollector({"a": pool}))
        with pytest.raises(ValueError, match="Duplicated"):
            registry.register(PoolCollector({"b": pool}))


def test_the_docs_list_every_metric():
    page = (Path(__file__).parents[2] / "docs/monitoring.md").read_text()
    listed = set(re.findall(r"^\| `(asynctrt_\w+?)(?:_total)?`", page, re.MULTILINE))
    assert listed == {family.name.removesuffix("_total") for family in families({})}

"""`bench` from end to end. Its runs are far too short for their figures to mean anything."""

import asyncio
import itertools
import os
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

import asynctrt
from asynctrt.cli.benchmark import bounds
from asynctrt.cli.benchmark.limit import Verdict
from asynctrt.cli.benchmark.target import prepared
from asynctrt.cli.benchmark.workload import choose_workload
from asynctrt.cli.samples import Sample
from asynctrt.graph.models import read
from asynctrt.memory import arena
from asynctrt.model.loader import Loader
from asynctrt.options import Options
from asynctrt.signature import Signature
from tests import models
from tests.cli.conftest import run, run_json
from tests.models import rows
from tests.simulation import tensorrt as simulation
from tests.simulation.driver import Failure, Result
from tests.simulation.install import FLAVOURS

QUICK = ("--seconds", 0.002)
ONE = (*QUICK, "--streams", 1, "--callers", 2)
CPU = ("--device", "cpu")


def settings(entries):
    return list(dict.fromkeys((entry["streams"], entry["max_batch"]) for entry in entries))


def defaults(model, device):
    async def ask():
        async with asynctrt.open_pool(model, device=device) as pool:
            return pool.streams, pool.max_batch

    return asyncio.run(ask())


@contextmanager
def loaded(model, **options):
    loader = Loader(Options.of(device="cuda", streams=1, **options))
    try:
        yield loader.load(read(model))
    finally:
        loader.unload()


def test_a_default_sweep_on_the_cpu():
    found, (streams, full) = run_json("bench", "d.onnx", *QUICK, *CPU), defaults("d.onnx", "cpu")
    points, ceiling = found["points"], found["ceiling"]
    assert found["default"] == {"streams": streams, "max_batch": full}
    assert settings(points) == list(itertools.product((1, streams, 2 * streams), (full // 4, full)))
    callers = [p["callers"] for p in points if settings([p]) == [(1, full)]]
    assert callers == [1, full // 4, full, 2 * full]
    assert (found["request"], ceiling["streams"], ceiling["batch"]) == ({"x": [1, 4]}, 8, full)
    assert found["recommended"] in points
    for point in points:
        assert point["requests"] >= point["callers"]
        assert 0 < point["p50_ms"] <= point["p99_ms"]
        assert point["share_of_ceiling"] == point["throughput"] / ceiling["throughput"]


@pytest.mark.parametrize("default", [4, 256])
def test_the_batches_follow_the_default_and_may_pass_it(tune, default):
    tune(most_rows=default, most_batch_bytes=32 * default)
    found = run_json("bench", "d.onnx", *QUICK, *CPU, "--streams", 1)
    assert settings(found["points"]) == [(1, default // 4), (1, default)]
    assert found["points"][-1]["callers"] == 2 * default
    batches = f"{default},{2 * default}"
    found = run_json("bench", "d.onnx", *QUICK, *CPU, "--callers", 2, "--batches", batches)
    assert {point["max_batch"] for point in found["points"]} == {default, 2 * default}
    assert (found["default"]["max_batch"], found["ceiling"]["batch"]) == (default, 2 * default)


@FLAVOURS
def test_onnx_is_built_once_for_each_batch_size(simulated, monkeypatch):
    builds, build = [], simulation.Builder.build_serialized_network
    monkeypatch.setattr(
        simulation.Builder, "build_serialized_network", lambda *a: builds.append(1) or build(*a)
    )
    shapes = ("--min-shapes", "x:1x2", "--opt-shapes", "x:4x6", "--max-shapes", "x:4x9")
    found = run_json("bench", "wide.onnx", *ONE, "--streams", 2, "--batches", "1,4,5", *shapes)
    assert len(builds) == 2
    assert ("Simulated GPU" in found["device_name"], found["request"]) == (True, {"x": [1, 6]})
    assert settings(found["points"]) == [(1, 1), (1, 4), (2, 1), (2, 4)]
    assert settings(found["skipped"]) == [(1, 5), (2, 5)]
    assert found["skipped"][0]["reason"] == "a launch takes 1 to 4 rows"


def test_an_engine_is_run_on_the_users_rows(simulated):
    seen = set()
    run("build", "d.onnx", "-o", "d.engine", "--max-batch", 2)
    simulation.state.tamper = lambda context, captured, outputs: seen.update(outputs["y"][:, 0])
    np.savez("inputs.npz", rows(7, 5).astype(np.float64))
    run("bench", "d.engine", *ONE, "--callers", 5, "--inputs", "inputs.npz")
    assert seen >= set(2 * rows(7, 5)[:, 0] + 1)


def test_with_no_gpu_onnx_goes_to_the_cpu_unless_a_gpu_was_asked_for(simulated):
    simulated.device_count = 0
    result = run("bench", "d.onnx", *ONE)
    assert result.stderr.count("running on the CPU") == 1
    assert "CPU, ONNX Runtime" in result.stdout
    assert "NO_DEVICE" in run("bench", "d.onnx", "--device", "cuda", code=1).stderr


def test_a_setting_that_the_gpu_has_no_room_for_is_reported_and_the_rest_go_on(simulated):
    allocate, slot_input = simulated._cuMemAlloc, 1000 * 4 * 4

    def three_slots_at_most(size):
        live = [m for m in simulated.live.values() if getattr(m, "kind", None) == "device"]
        if size == slot_input and sum(m.content.size == size for m in live) >= 3 * 2:
            raise Failure(Result.CUDA_ERROR_OUT_OF_MEMORY)
        return allocate(size)

    simulated._cuMemAlloc = three_slots_at_most
    found = run_json("bench", "d.onnx", *ONE, "--streams", "4,5", "--batches", "2,1000")
    assert (found["ceiling"]["streams"], found["ceiling"]["batch"]) == (3, 1000)
    assert settings(found["points"]) == [(1, 2), (1, 1000), (4, 2), (5, 2)]
    assert settings(found["skipped"]) == [(4, 1000), (5, 1000)]
    assert "OUT_OF_MEMORY" in found["skipped"][0]["error"]


def check_limit(limit, *, on_gpu):
    assert limit["verdict"] in set(get_args(Verdict)) - ({"cpu"} if on_gpu else {"gpu", "bus"})
    assert limit["try"]
    allows = limit["allows"]
    for figure in (allows["bus"], limit["upload_speed"], limit["download_speed"]):
        assert figure > 0 if on_gpu else figure is None
    assert min(allows["device"], allows["host_copies"], limit["copy_speed"]) > 0


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_limit_rests_on_the_bytes_of_one_request(simulated, device):
    Path("m.onnx").write_bytes(models.ADD)
    shapes = ("--min-shapes", "a:1x3,b:1x3", "--max-shapes", "a:4x3,b:4x3")
    found = run_json("bench", "m.onnx", *ONE, "--device", device, *shapes)
    limit = found["limit"]
    check_limit(limit, on_gpu=device == "cuda")
    assert (limit["input_bytes"], limit["output_bytes"]) == (24, 12)
    assert limit["point"] in found["points"]


@pytest.mark.skipif(not arena.is_possible(), reason="needs Linux 5.12")
def test_outputs_that_are_handed_over_count_as_no_copy(simulated, alone_with_cuda):
    Path("m.onnx").write_bytes(models.double("n, 131072"))
    with prepared(Path("m.onnx"), {"max_batch": 2}) as target:
        traffic = bounds.measure_bounds(target, None, 0, 1)[0].traffic
    assert traffic.handed_over == traffic.down == 512 << 10


@pytest.mark.parametrize(
    ("shape", "precision", "images"),
    [("n, 3, 32, 32", None, ["x"]), ("n, 32, 32, 3", "fp16", ["x"]), ("n, 8, 32, 32", None, [])],
)
def test_images_and_fp16_are_recognised_in_an_engine(simulated, shape, precision, images):
    engine = asynctrt.build(models.double(shape), max_batch=2, precision=precision)
    with loaded(engine) as model:
        workload = choose_workload(model, None)
    assert (workload.float_images, workload.is_fp16) == (images, precision == "fp16")


def test_a_memory_limit():
    limit = ("--max-batch", 32, "--memory-limit", len(models.D) + 2 * 32 * 16)
    text = run("bench", "d.onnx", *ONE, *CPU, "--streams", 3, *limit).stdout
    assert "in batches of 32 on 2 streams" in text
    assert "Not measured: streams=3, max_batch=32, because it does not fit in memory." in text
    text = run("bench", "d.onnx", *QUICK, *CPU, "--streams", 9, *limit, code=1).stdout
    assert text.endswith("No setting could be measured.\n")
    assert "--memory-limit" in run("bench", "d.onnx", *CPU, "--memory-limit", 9, code=1).stderr


def test_a_fault_is_not_taken_for_a_lack_of_memory(simulated):
    simulated.faults["cuMemAlloc"] = Result.CUDA_ERROR_ILLEGAL_ADDRESS
    assert "ILLEGAL_ADDRESS" in run_json("bench", "d.onnx", code=1)["error"]
    assert simulated.calls.count("cuMemAlloc") == 1


def test_rates_are_given_outright_or_as_a_share_of_the_ceiling():
    flags = ("--seconds", 0.01, "--streams", 1, "--batches", 4, "--rate", "300,0.1%")
    # A budget that nothing meets, since whether a setting keeps up depends on the machine.
    found = run_json("bench", "d.onnx", *CPU, *flags, "--budget-ms", 1e-9, code=1)
    rates = sorted([300, found["ceiling"]["throughput"] / 1000])
    assert [point["rate"] for point in found["points"]] == pytest.approx(rates)
    for point in found["points"]:
        assert (point["callers"], point["requests"]) == (None, max(round(point["rate"] / 100), 1))


def test_a_budget_that_nothing_meets_fails_and_keeps_the_figures():
    found = run_json("bench", "d.onnx", *ONE, *CPU, "--budget-ms", 1e-9, code=1)
    assert (found["recommended"], len(found["points"])) == (None, 2)
    assert found["advice"].startswith("No setting fits")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("model", "flags", "shapes", "batches"),
    [
        (models.SOFTMAX_OVER_ROWS, ("--batches", 2, "--max-batch", 8), {"x": [8, 4]}, [None]),
        (models.NON_ZERO, ("--max-batch", 8), {"x": [8]}, [None]),
        (models.RESHAPE, ("--opt-shapes", "s:2x3"), {"x": [6]}, [None]),
        (models.double("4, 4"), (), {"x": [1, 4]}, [4]),
        (models.double("1, 4"), ("--batches", "8,32"), {"x": [1, 4]}, [8, 32]),
        (
            models.ADD,
            ("--min-shapes", "a:1x3,b:1x3", "--max-shapes", "a:4x3,b:4x3"),
            {"a": [1, 3], "b": [1, 3]},
            [1, 4],
        ),
    ],
    ids=["softmax", "non-zero", "reshape", "four rows", "one row", "two inputs"],
)
def test_other_kinds_of_model(simulated, device, model, flags, shapes, batches):
    Path("m.onnx").write_bytes(model)
    found = run_json("bench", "m.onnx", *ONE, "--device", device, *flags)
    assert found["request"] == shapes
    assert [point["max_batch"] for point in found["points"]] == batches


@pytest.mark.parametrize(("name", "start"), [("p.PNG", b"\x89PNG"), ("p.svg", b"<?xml")])
def test_a_plot_is_written(name, start):
    Path(r"$\bad$.onnx").write_bytes(models.D)
    run_json("bench", r"$\bad$.onnx", *ONE, *CPU, "--plot", name)
    assert Path(name).read_bytes().startswith(start)


def test_a_bad_plot_or_inputs_file_is_refused_before_anything_is_built(simulated, monkeypatch):
    def refusal(*flags):
        return run("bench", "d.onnx", *flags, code=1).stderr

    Path("folder.png").mkdir()
    assert "folder does not exist" in refusal("--plot", "absent/p.png")
    assert "not a regular file" in refusal("--plot", "folder.png")
    assert "No such file" in refusal("--inputs", "absent.npz")
    monkeypatch.setattr("os.access", lambda path, mode: mode != os.W_OK)
    assert "read-only" in refusal("--plot", "p.png")
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "asynctrt[plot]" in refusal("--plot", "p.png")
    assert simulated.calls == []


@pytest.mark.parametrize(
    "flags",
    [
        *("--streams 0", "--streams 1,", "--batches 1.5", "--callers 1000000", "--rate 0"),
        *("--rate fast", "--rate 5 --callers 5", "--seconds 0", "--seconds inf"),
        *("--budget-ms nan", "--budget-ms -1", "--plot d.onnx", "--memory-limit much"),
    ],
)
def test_a_mistake_in_the_arguments_names_its_flag(flags):
    assert flags.split()[0] in run("bench", "d.onnx", *flags.split(), code=2).stderr


def test_the_floor_and_the_ceiling_of_slots_that_take_a_known_time(monkeypatch):
    now = 0

    class Slot:
        ends = 0

        def stage(self, shapes):
            assert self.ends <= now
            return [np.empty(shape) for shape in shapes]

        def launch_is_quick(self, route):
            return True

        def launch(self, rows, route, is_alone=False):
            self.ends = now + 2

        def wait(self):
            nonlocal now
            now = max(now, self.ends)

    monkeypatch.setattr(bounds, "perf_counter", lambda: now)
    sample, stop = Sample([rows(0)], (), Signature([], {})), threading.Event()
    assert bounds.floor(Slot(), sample, 10, stop) == 2
    # Only the last, partly filled turn of the eight keeps it under four a second.
    assert 3.9 < bounds.ceiling([Slot() for _ in range(8)], sample, 100, stop) <= 4


@pytest.mark.gpu
def test_on_a_real_gpu():
    Path("matmul.onnx").write_bytes(models.exact_matmul()[0])
    flags = ("matmul.onnx", "--device", "cuda", "--max-batch", 4, "--streams", "1,2")
    found = run_json("bench", *flags, "--seconds", 0.05, "--callers", "1,8")
    assert found["ceiling"]["streams"] == 8
    assert settings(found["points"]) == [(1, 1), (1, 4), (2, 1), (2, 4)]
    assert found["recommended"] in found["points"]
    found = run_json("bench", *flags, "--seconds", 0.2, "--batches", 4, "--rate", 200)
    assert [(p["requests"], p["unanswered"]) for p in found["points"]] == [(40, 0)] * 2


@pytest.mark.gpu
def test_the_limit_on_a_real_gpu():
    Path("images.onnx").write_bytes(models.double("n, 3, 224, 224"))
    flags = ("--device", "cuda", "--max-batch", 8, "--streams", 2, "--seconds", 0.2)
    limit = run_json("bench", "images.onnx", *flags)["limit"]
    check_limit(limit, on_gpu=True)
    assert min(limit["allows"]["loop"], limit["loop_busy"]) > 0
    assert limit["input_bytes"] == limit["output_bytes"] == 3 * 224 * 224 * 4

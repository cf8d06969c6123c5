"""`asynctrt doctor --self-test`."""

import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

from asynctrt.cli.self_test import models, processes
from asynctrt.cli.self_test.checks import CHECKS
from asynctrt.cli.self_test.trial import Trial
from asynctrt.cli.self_test.worker import judge
from tests.cli.conftest import run, run_json
from tests.cli.self_test_worker import add_one, shrink
from tests.cli.test_doctor import installed  # noqa: F401 - A fixture.
from tests.models import alone
from tests.reachable import held
from tests.simulation import tensorrt as simulation
from tests.simulation.install import FLAVOURS

OVERLAP = "overlapped convolutions"
EACH_CHECK = pytest.mark.parametrize("name", CHECKS)
POSIX = pytest.mark.skipif(os.name != "posix", reason="needs signals")


@pytest.fixture
def small(simulated, monkeypatch):
    shrink(monkeypatch)
    return simulated


@pytest.fixture
def only(simulated, installed, monkeypatch):  # noqa: F811
    """Keeps the checks that are named, each with its fault or None, on the simulated driver."""

    def only(faults):
        monkeypatch.setattr(processes, "CHECKS", {name: CHECKS[name] for name in faults})
        program = processes.PROGRAM.replace("asynctrt.cli.self_test.", "tests.cli.self_test_")
        monkeypatch.setattr(processes, "PROGRAM", program.replace("main(", f"main({faults}, "))

    return only


def checks_of(report):
    return {check["name"]: check for check in report["self_test"]["checks"]}


@EACH_CHECK
@FLAVOURS
def test_each_check_passes_on_a_sound_stack(small, name):
    status, found = judge(name, "cuda")
    assert status == "passed", found
    assert "round" not in found


@EACH_CHECK
def test_each_check_notices_wrong_answers(small, name):
    simulation.state.tamper = add_one
    status, found = judge(name, "cuda")
    assert status == "failed"
    assert "answers are wrong" in found
    assert "streams=1" not in found


def test_a_fault_of_graphs_fails_only_their_check(small):
    simulation.state.tamper = lambda *run: run[1] and add_one(*run)
    assert [judge(name, "cuda")[0] for name in ("batching", "graphs")] == ["passed", "failed"]


def test_a_stack_that_cannot_capture_fails_with_the_reason(small):
    simulation.state.capturable = False
    assert judge("graphs", "cuda")[1].startswith("graphs are off, because")


def test_one_wrong_answer_among_overlapped_runs_has_its_remedy(small, monkeypatch):
    def spoil_one(*run):
        simulation.state.tamper = lambda *_: None
        add_one(*run)

    def once_right_alone(trial, then="", judge=Trial.expect_no_wrong_answer):
        judge(trial, then)
        simulation.state.tamper = spoil_one

    monkeypatch.setattr(Trial, "expect_no_wrong_answer", once_right_alone)
    status, found = judge(OVERLAP, "cuda")
    assert status == "failed"
    assert found.startswith("1 of 11 answers are wrong when runs overlap, so pass streams=1")


def test_convolutions_that_always_round_alike_pass_and_are_said_to(small):
    def round_up(context, captured, outputs):
        outputs["y"] *= 1.001

    simulation.state.tamper = round_up
    status, found = judge(OVERLAP, "cuda")
    assert (status, found.endswith("which round")) == ("passed", True)


def test_an_error_in_a_task_is_named(small, monkeypatch):
    monkeypatch.setattr(Trial, "compare", lambda *_: 1 / 0)
    assert judge("sequences", "cuda") == ("failed", "ZeroDivisionError: division by zero")


def test_the_convolutions_stay_exact_in_float16_and_do_not_die_out():
    model, x = models.convolutions(), Trial("cpu").values(*models.PICTURE)
    exposed = onnx.load_from_string(model.onnx)
    inner = [node.output[0] for node in exposed.graph.node if node.op_type == "Conv"]
    exposed.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, inner))
    (outputs,) = alone(exposed.SerializeToString(), [{"x": x}])
    np.testing.assert_array_equal(outputs["y"], model.answer(x)["y"], strict=True)
    assert 4 * max(np.abs(values).max() for values in outputs.values()) <= 2048
    assert np.count_nonzero(outputs["y"]) > x.size / 4


def test_with_no_gpu_the_cpu_runs_what_it_can_and_that_is_no_pass(simulated):
    simulated.device_count = 0
    Path("numpy.py").write_text("raise ImportError('the current folder is not for imports')")
    report = run_json("doctor", "--self-test", code=1)
    statuses = {name: check["status"] for name, check in checks_of(report).items()}
    skipped = dict.fromkeys(["graphs", "GPU inputs", OVERLAP], "skipped")
    assert statuses == dict.fromkeys(CHECKS, "passed") | skipped
    assert (report["passed"], report["self_test"]["device"]) == (False, "cpu")
    assert "NO_DEVICE" in report["self_test"]["why_no_gpu"]
    assert "driver" in [check["subject"] for check in report["checks"]]


@pytest.mark.parametrize("simulated", ["tensorrt_lean"], indirect=True)
def test_a_runtime_that_cannot_build_has_not_been_tested(only):
    only({"graphs": None})
    text = run("doctor", "--self-test", code=1).stdout
    assert "skipped  graphs    it needs a GPU\n" in text
    assert "No GPU was tested: tensorrt_lean" in text


def test_asking_for_the_cpu_needs_no_gpu(simulated, only):
    simulated.device_count = 0
    only({"batching": None, "graphs": None})
    text = run("doctor", "--self-test", "--device", "cpu").stdout
    assert text.endswith("On cpu: 1 passed, 1 skipped.\n")


def test_a_sound_gpu_passes_and_the_command_itself_makes_no_context(simulated, only):
    only({"graphs": None})
    report = run_json("doctor", "--self-test")
    assert (report["passed"], report["self_test"]["device"]) == (True, "cuda:0")
    assert "cuDevicePrimaryCtxRetain" not in simulated.calls


@POSIX
def test_crashes_and_wrong_answers_are_reported_and_the_run_goes_on(only):
    only({"batching": None, "graphs": "wrong", "profiles": "crash at exit", "buckets": "crash"})
    sound, wrong, late, crashed = checks_of(
        run_json("doctor", "--self-test", "--jobs", 1, code=1)
    ).values()
    statuses = [check["status"] for check in (sound, wrong, late, crashed)]
    assert statuses == ["passed", "failed", "crashed", "crashed"]
    assert "80 of 80 answers are wrong; in the first, 'y', of shape (1, 64)" in wrong["found"]
    assert "SIGSEGV, after the check had passed" in late["found"]
    assert crashed["found"] == "its process ended with SIGSEGV"
    assert "Fatal Python error: Segmentation fault" in crashed["log"]


def test_a_hang_is_stopped_and_shows_where_it_was(only, monkeypatch):
    monkeypatch.setattr(processes, "GRACE", 150)
    only({"graphs": "hang"})
    (check,) = checks_of(run_json("doctor", "--self-test", "--timeout", 1, code=1)).values()
    assert (check["status"], check["found"]) == ("timed out", "it was stopped at the limit of 1 s")
    assert "in hang" in check["log"]


def test_workers_that_do_not_stop_themselves_are_killed(only, monkeypatch):
    only({"batching": None, "graphs": None})
    monkeypatch.setattr(processes, "PROGRAM", "import threading; threading.Event().wait()")
    monkeypatch.setattr(processes, "GRACE", 0.1)
    text = run("doctor", "--self-test", "--timeout", 1, "--jobs", 2, code=1).stdout
    assert "TIMED OUT  graphs" in text
    assert "On cuda:0: 2 timed out.\n--json adds" in text


def test_ctrl_c_leaves_no_process(only, monkeypatch):
    def interrupt(worker):
        started.append(held(worker, subprocess.Popen)[0].pid)
        raise KeyboardInterrupt

    started = []
    only({"graphs": "hang"})
    monkeypatch.setattr(processes._Worker, "poll", interrupt)
    run("doctor", "--self-test", code=130)
    assert [psutil.pid_exists(pid) for pid in started] == [False]


@pytest.mark.parametrize("flags", [("--jobs", 1), ("--device", "cpu"), ("--timeout", 5)])
def test_its_flags_need_it(flags):
    assert "go with --self-test" in run("doctor", *flags, code=2).output


@pytest.mark.gpu
@pytest.mark.timeout(900)
def test_on_a_real_gpu():
    results = processes.run_checks("cuda", processes.default_jobs(), 180)
    failures = [
        f"{result.name} {result.status}: {result.found}\n{result.log}"
        for result in results
        if result.status != "passed"
    ]
    assert not failures, "\n".join(failures)

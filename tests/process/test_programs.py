"""Forking, exiting, GPU faults, and other libraries' captures."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
CAN_FORK = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def run(program, device, module="programs"):
    """What it prints. It must end well, and nothing may complain on standard error."""
    command = [sys.executable, "-Xfaulthandler", "-Wignore", "-m", f"tests.process.{module}"]
    root = Path(__file__).parents[2]
    ended = subprocess.run(
        [*command, program, device], capture_output=True, text=True, timeout=90, cwd=root
    )
    assert (ended.returncode, ended.stderr) == (0, ""), ended.stdout + ended.stderr
    return ended.stdout.splitlines()


@CAN_FORK
@DEVICES
def test_a_forked_child_is_refused_and_the_parent_goes_on(device):
    assert run("fork", device) == ["child: broken True", "child: broken True", "parent: ok"]


@CAN_FORK
@DEVICES
def test_a_forked_child_keeps_the_answers_that_it_inherits(device):
    assert run("fork_with_a_large_answer", device) == ["child: True"]


@CAN_FORK
@DEVICES
def test_a_forked_child_may_close_and_exit(device):
    assert run("fork_and_exit_normally", device) == ["child: refused", "parent: closed"]


@DEVICES
@pytest.mark.parametrize(
    "program",
    ["never_closed", "loop_abandoned", "loop_abandoned_with_threads_at_work", "interrupted"],
)
def test_exiting_with_work_in_flight(program, device):
    assert run(program, device) == ["leaving"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("program", "status"), [("trap", "CUDA_ERROR_"), ("illegal_address", "ILLEGAL_ADDRESS (700)")]
)
def test_a_real_fault_fails_everyone_and_says_to_restart(program, status):
    summary, message = run(program, "cuda")
    assert summary == "{'DeviceError'} broken"
    assert status in message
    assert message.endswith("restart it")


@pytest.mark.gpu
def test_the_process_can_exit_after_abandoning_a_launch():
    assert run("stuck", "cuda") == ["True"]


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
@pytest.mark.parametrize(
    ("program", "survived"),
    [
        ("freeing", ["tensor", "pinned", "stream", "loan", "blind loan", "full GPU"]),
        ("serving", ["array", "on_device", "torch", "pinned", "stream"]),
        ("batching", ["many at once"]),
        ("opening", ["open", "swap", "close"]),
        ("closing", ["close", "collected", "many captures", "an error on another stream"]),
    ],
)
def test_torchs_graph_capture_is_left_intact(program, survived):
    assert run(program, "cuda", "captures") == survived


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
def test_torch_may_wait_for_the_device_while_a_pool_opens():
    assert run("waiting", "cuda", "captures") == ["waits"]

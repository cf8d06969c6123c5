from pathlib import Path

import numpy as np
import pytest

import asynctrt
from asynctrt.cli.comparison import Tally
from tests import models
from tests.cli.conftest import run, run_json
from tests.step_models import PLUS_ONE, embedding, negating

PIXELS = ("--before", "x=pixels(mean=[1, 2, -3], scale=1/4)")
TOP = ("--after", "y=top_k(2, axis=-1)")


@pytest.fixture(autouse=True)
def more_files(files):
    Path("image.onnx").write_bytes(negating("n, 3, 5, 6"))
    Path("text.onnx").write_bytes(embedding())
    Path("plus (1).onnx").write_bytes(PLUS_ONE)


def tensors(*arguments):
    found = run_json("inspect", *arguments)
    return {t["name"]: (t["dtype"], t["shape"]) for t in found["tensors"]}, found["not_opened"]


def test_inspect_shows_the_model_with_its_steps():
    found, _ = tensors("image.onnx", *PIXELS, *TOP)
    assert found["x"] == ("uint8", [-1, 5, 6, 3])
    assert found["y.indices"] == ("int64", [-1, 3, 5, 2])
    found, reason = tensors("text.onnx", "--after", "y=mean_pool(mask, normalize=False)")
    assert (found["y"], reason) == (("float32", [-1, 6]), None)


def test_a_step_that_does_not_fit_is_an_error():
    assert "does not fit before input 'x'" in run("inspect", "d.onnx", *PIXELS, code=1).stderr
    assert "--after names 'z'" in run("inspect", "d.onnx", "--after", "z=top_k(1)", code=1).stderr


def test_build_runs_steps_in_the_order_of_their_flags(simulated):
    run("build", "d.onnx", "-o", "d.engine", "--after", "y=plus (1).onnx", *TOP)
    with asynctrt.open_blocking("d.engine") as pool:
        assert pool.infer(np.float32([[0, 3, 1, 2]]))["y"].tolist() == [[8, 6]]


def test_verify_compares_with_the_model_and_its_steps(simulated):
    def first_check(*arguments, code=0):
        found = run_json("verify", *arguments, "--runs", 8, code=code)
        return found["checks"][0]["status"]

    assert first_check("image.onnx", *PIXELS, *TOP) == "passed"
    run("build", "image.onnx", "-o", "image.engine", *PIXELS, *TOP)
    engine = ("image.engine", "--onnx", "image.onnx", *TOP)
    assert first_check(*engine, *PIXELS) == "passed"
    assert first_check(*engine, "--before", "x=pixels", code=1) == "failed"
    assert "built already" in run("verify", "image.engine", *TOP, code=1).stderr


def test_verify_finds_the_first_wrong_tensor_behind_a_step(simulated):
    body, w = "a = MatMul(x, w) b = MatMul(a, w) y = Relu(b)", np.eye(4, dtype="f") * 1e3
    Path("m.onnx").write_bytes(models.rowwise(body, w=w))
    flags = ("--precision", "fp16", "--runs", 4, "--before", "x=plus (1).onnx", *TOP)
    with np.errstate(all="ignore"):
        assert run_json("verify", "m.onnx", *flags)["passed"]  # A pool goes back to float32.
        flags += ("--no-check",)
        assert run_json("verify", "m.onnx", *flags, code=1)["first_wrong_tensor"] == "b"


def test_verify_tells_of_a_tipped_choice_and_judges_the_scores():
    tally, names = Tally("check", 0.01, excused=["y.indices"]), ["y", "y.indices"]
    wanted = [np.float32([2, 2]), np.int64([0, 1])]
    tally.add(names, [np.float32([2.001, 2]), np.int64([1, 0])], wanted, "(2,)")
    assert (tally.status, "'y.indices' differs in 1" in tally.detail()) == ("passed", True)
    tally.add(names, [np.float32([3, 2]), np.int64([0, 1])], wanted, "(2,)")
    assert tally.status == "failed"


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_bench_sends_what_the_step_takes(simulated, device):
    quick = ("--seconds", 0.05, "--streams", 1, "--batches", 2, "--callers", 2, "--max-batch", 2)
    found = run_json("bench", "image.onnx", *PIXELS, *TOP, "--device", device, *quick)
    assert found["limit"]["input_bytes"] == 5 * 6 * 3


@pytest.mark.parametrize(
    "flag",
    [
        *("y", "=top_k(1)", "top_k(k=1)", "y=top_k", "y=top_k(0)", "y=top_k(1", "y=topk(1)"),
        *("y=top_k(1)(2)", "y=top_k(len('a'))", "y=top_k(1/0)", "y=top_k(1, side=2)"),
    ],
)
def test_a_malformed_step_is_a_usage_error(flag):
    assert "--after" in run("inspect", "d.onnx", "--after", flag, code=2).output

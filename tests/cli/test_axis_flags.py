"""The flags for axes and buckets, and those that trtexec also has."""

import re
from pathlib import Path

import numpy as np
import pytest

from tests import models
from tests.cli.conftest import run, run_json
from tests.pool.test_padding import MASKED_MEAN, MEAN


@pytest.fixture(autouse=True)
def more_files(files):
    Path("masked.onnx").write_bytes(MASKED_MEAN)
    Path("mean.onnx").write_bytes(MEAN)
    Path("step.onnx").write_bytes(models.recurrent_step())


def test_inspect_says_what_the_pool_will_do():
    found = run_json("inspect", "masked.onnx", "--axes", "length:1:256")
    assert found["buckets"]["enabled"]
    assert "[16, 32, 48, 64, 96, 128, 192, 256]; the graph shows" in found["buckets"]["reason"]
    text = run("inspect", "mean.onnx", "--axes", "t:1:4:8").stdout
    assert re.search(r"tuned for \(32, 4\)(.|\n)*buckets +off: .*ReduceMean", text)


def test_inspect_shows_the_batch_axes():
    found = run_json("inspect", "step.onnx", "--batch-axes", "sta*:1")
    assert found["batch_axes"] == {"x": 0, "state": 1, "y": 0, "after": 1}


def test_build_keeps_the_buckets_in_the_engine(simulated):
    run("build", "mean.onnx", "-o", "m.engine", "--buckets", "4,8", "--pad", "x:0", "--inexact")
    assert "[4, 8]; exact=False" in run_json("inspect", "m.engine")["buckets"]["reason"]
    assert not run_json("inspect", "m.engine", "--buckets", "off")["buckets"]["enabled"]


def test_verify_compares_a_padded_answer_with_the_exact_one(simulated):
    np.savez("short.npz", x=np.float32([[2, 4]]))
    flags = ("--buckets", "4,8", "--inputs", "short.npz", "--runs", 8)
    assert "pass --inexact" in run("verify", "mean.onnx", *flags).stderr
    found = run_json("verify", "mean.onnx", *flags, "--inexact", code=1)
    assert (found["checks"][0]["error"], found["first_wrong_tensor"]) == (0.5, None)
    assert run_json("verify", "masked.onnx", "--axes", "length:1:20", "--runs", 8)["passed"]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("flags", "shapes"),
    [
        (["step.onnx"], {"x": [1, 4], "state": [2, 1, 4]}),
        (["masked.onnx", "--axes", "length:1:20"], {"x": [1, 20], "mask": [1, 20]}),
        (["wide.onnx", "--buckets", "4,8", "--inputs", "short.npz"], {"x": [1, 2]}),
    ],
    ids=range(3),
)
def test_bench(simulated, device, flags, shapes):
    np.savez("short.npz", x=np.float32([[2, 4]]))
    quick = ("--seconds", 0.02, "--streams", 1, "--batches", 4, "--callers", 4, "--max-batch", 4)
    found = run_json("bench", *flags, "--device", device, *quick)
    assert (found["request"], found["batching"]["enabled"]) == (shapes, True)


@pytest.mark.parametrize(
    "flags",
    [
        "--axes length",
        "--axes length:9:1",
        "--axes a:1:2 --axes a:1:3",
        "--batch-axes x:-1",
        "--buckets 4,x",
        "--buckets 0",
        "--buckets off --inexact",
        "--pad x",
        "--pad-axes 1,1",
    ],
)
def test_a_mistake_is_a_usage_error(flags):
    assert "Usage" in run("inspect", "masked.onnx", *flags.split(), code=2).stderr


def test_a_small_workspace_needs_a_unit(simulated):
    assert "4096MiB" in run("build", "d.onnx", "-o", "e", "--workspace", 4096, code=2).output
    assert "trtexec" not in run("build", "d.onnx", "-o", "e", "--workspace", "4GiB").stderr


def test_trtexecs_scalars_and_wildcards(simulated):
    model = models.model("(float[n, w] xs, float k) => (float[n, w] y)", "y = Mul(xs, k)")
    Path("k.onnx").write_bytes(model)
    for scalar in ("k:scalar", "k:"):
        found = run_json("inspect", "k.onnx", "--optShapes", f"x*:2x3,{scalar}")
        assert [found["profiles"][0][name]["max"] for name in ("xs", "k")] == [[2, 3], []]

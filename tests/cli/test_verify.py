"""Each check passes on a sound engine, and is the one that fails under its own fault."""

import itertools
import threading
from pathlib import Path

import numpy as np
import pytest

from asynctrt.checking.expected import largest_error
from tests import models
from tests.cli.conftest import run, run_json
from tests.models import rows
from tests.simulation import tensorrt as simulation
from tests.simulation.install import FLAVOURS

QUICK = ("--runs", 200, "--max-batch", 8)
NAMES = ("ONNX Runtime", "single", "one", "plain")


def statuses(*arguments, code=0):
    found = run_json("verify", *arguments, code=code)
    assert found["passed"] == (code == 0)
    assert tuple(check["name"].split("against ")[1] for check in found["checks"]) == NAMES
    return [check["status"] for check in found["checks"]]


def always(context, captured, outputs):
    outputs["y"] *= 1.05


def in_a_batch_of_eight(context, captured, outputs):
    if len(outputs["y"]) == 8:
        outputs["y"][[6, 7]] = outputs["y"][[7, 6]]


def now_and_then_off_the_main_thread():
    turns = itertools.count()

    def tamper(context, captured, outputs):
        if "ThreadPoolExecutor" in threading.current_thread().name and next(turns) % 100 == 50:
            outputs["y"] *= 1.001

    return tamper


def in_a_graph(context, captured, outputs):
    if captured and len(outputs["y"]) == 2:
        outputs["y"] *= 1.015


@FLAVOURS
@pytest.mark.parametrize(
    ("fault", "failing"),
    [
        (lambda *_: None, []),
        (always, ["ONNX Runtime"]),
        (in_a_batch_of_eight, ["ONNX Runtime", "single"]),
        (now_and_then_off_the_main_thread(), ["one"]),
        (in_a_graph, ["plain"]),
    ],
)
def test_each_fault_fails_its_check(simulated, fault, failing):
    simulation.state.tamper = fault
    expected = ["failed" if name in failing else "passed" for name in NAMES]
    assert statuses("d.onnx", *QUICK, code=int(bool(failing))) == expected


def test_a_failure_says_where_and_by_how_much(simulated):
    simulation.state.tamper = always
    text = run("verify", "d.onnx", *QUICK, code=1).stdout
    assert "FAILED" in text
    assert "the largest error is 0.05, in output 'y', on inputs (" in text
    run("verify", "d.onnx", *QUICK, "--tolerance", 0.06)


def test_an_engine_is_compared_with_the_onnx_that_is_given(simulated):
    run("build", "d.onnx", "-o", "d.engine")
    Path("other.onnx").write_bytes(models.rowwise("y = Neg(x)"))
    Path("ints.onnx").write_bytes(models.identity("int32"))
    assert statuses("d.engine", *QUICK) == ["skipped", *["passed"] * 3]
    assert statuses("d.engine", *QUICK, "--onnx", "d.onnx") == ["passed"] * 4
    assert statuses("d.engine", *QUICK, "--onnx", "other.onnx", code=1)[0] == "failed"
    assert "int32" in run("verify", "d.engine", "--onnx", "ints.onnx", code=1).stderr


def test_the_users_inputs_reach_a_fault_that_random_ones_miss(simulated):
    def on_large_values(context, captured, outputs):
        outputs["y"][outputs["y"] > 2100] = np.nan

    simulation.state.tamper = on_large_values
    np.savez("inputs.npz", rows(1, 20).astype(np.float64))
    assert statuses("d.onnx", *QUICK)[0] == "passed"
    assert statuses("d.onnx", *QUICK, "--inputs", "inputs.npz", code=1)[0] == "failed"


def test_bad_inputs_are_explained(simulated):
    np.savez("names.npz", a=rows(0), b=rows(0))
    np.savez("shape.npz", x=rows(0, 1, 5))
    np.savez("pickle.npz", x=np.array([None]))
    Path("half.npz").write_bytes(Path("shape.npz").read_bytes()[:90])
    for name, message in (
        *(("names", "'x' is missing"), ("shape", "(1, 5) is outside"), ("absent", "No such file")),
        *(("pickle", "of numbers"), ("half", "not a whole")),
    ):
        assert message in run("verify", "d.onnx", "--inputs", f"{name}.npz", code=1).stderr


def test_checks_that_do_not_apply_are_skipped(simulated):
    Path("reshape.onnx").write_bytes(models.RESHAPE)
    Path("nonzero.onnx").write_bytes(models.NON_ZERO)
    values = ("--min-shapes", "s:1x1", "--opt-shapes", "s:2x3", "--max-shapes", "s:6x6")
    assert statuses("reshape.onnx", *QUICK, *values) == ["passed", "skipped", "passed", "passed"]
    assert statuses("nonzero.onnx", *QUICK) == ["passed", "skipped"] * 2
    assert statuses("d.onnx", *QUICK, "--device", "cpu") == [
        "skipped",
        "passed",
        "passed",
        "skipped",
    ]


def test_with_no_gpu_it_does_not_pass_on_the_cpu_instead(simulated):
    simulated.device_count = 0
    assert "NO_DEVICE" in run("verify", "d.onnx", code=1).stderr


@pytest.mark.parametrize(
    ("found", "expected", "size"),
    [
        ([1.0, 4.1], [1.0, 4.0], 0.025),
        ([np.nan, np.inf], [np.nan, np.inf], 0),
        ([np.nan], [1.0], np.inf),
        ([np.inf], [-np.inf], np.inf),
        ([1e-6], [0.0], 1e-3),
        ([1000, 1], [1000, 2], np.inf),
        ([1.0], [1.0, 1.0], np.inf),
    ],
)
def test_the_measure_of_error(found, expected, size):
    assert largest_error(np.array(found), np.array(expected)) == pytest.approx(size)


@pytest.mark.gpu
def test_on_a_real_gpu():
    Path("matmul.onnx").write_bytes(models.exact_matmul()[0])
    assert statuses("matmul.onnx", *QUICK) == ["passed"] * 4
    run("build", "matmul.onnx", "-o", "matmul.engine", "--max-batch", 4)
    assert run_json("inspect", "matmul.engine")["graphs"]["enabled"]
    assert run_json("doctor")["passed"]


def test_an_errors_kind_is_a_public_class():
    assert run_json("verify", "wide.onnx", "--device", "cpu", code=1)["kind"] == "ModelError"


def test_without_a_gpu_it_says_how_to_use_the_cpu(simulated):
    simulated.device_count = 0
    assert "or pass --device cpu" in run("verify", "d.onnx", code=1).output


@pytest.mark.parametrize("layers", [3, 120])
def test_the_first_tensor_that_goes_wrong_is_named(simulated, layers):
    names = ["x", *(f"h{n}" for n in range(layers)), "y"]
    steps = [f"{b} = Relu({a})" for a, b in itertools.pairwise(names)]
    steps[layers - 2] = f"a = MatMul({names[layers - 2]}, w) {names[layers - 1]} = MatMul(a, w)"
    Path("m.onnx").write_bytes(models.rowwise(" ".join(steps), w=np.eye(4, dtype="f") * 1e3))
    flags = ("verify", "m.onnx", "--no-check", "--precision", "fp16", "--runs", 4, "--max-batch", 2)
    with np.errstate(all="ignore"):
        assert run_json(*flags, code=1)["first_wrong_tensor"] == names[layers - 1]
        assert "from the MatMul node that makes" in run(*flags, code=1).stdout


def test_opt_shapes_that_cannot_run_are_named():
    Path("m.onnx").write_bytes(
        models.model(
            "(float[n, w] x) => (float[n, 2, k] y)", "y = Reshape(x, s)", s=np.int64([0, 2, -1])
        )
    )
    flags = ("--min-shapes", "x:1x2", "--opt-shapes", "x:1x3", "--max-shapes", "x:1x4")
    (line,) = run_json("verify", "m.onnx", "--device", "cpu", "--runs", 4, *flags)["not_run"]
    assert line.startswith("the opt shapes (1, 3) cannot run")


def test_damage_anywhere_in_the_inputs_is_named():
    np.savez_compressed("whole.npz", x=np.arange(400, dtype="f").reshape(100, 4))
    whole = Path("whole.npz").read_bytes()
    for place in (0, 60, 120, 400, len(whole) - 64):
        Path("bad.npz").write_bytes(whole[:place] + b"\xff" * 6 + whole[place + 6 :])
        result = run("verify", "d.onnx", "--device", "cpu", "--inputs", "bad.npz", code=1)
        assert "cannot read the inputs 'bad.npz'" in result.stderr


def test_a_name_that_is_not_utf8_is_named():
    model = models.model("(float[n, 4] QQQ) => (float[n, 4] y)", "y = Neg(QQQ)")
    Path("m.onnx").write_bytes(model.replace(b"QQQ", b"Q\xffQ"))
    assert "not UTF-8" in run("verify", "m.onnx", "--device", "cpu", code=1).stderr

from pathlib import Path

import onnx
import pytest

from tests import models
from tests.cli.conftest import run, run_json


def test_an_engine_with_two_profiles_is_built_and_inspected(simulated):
    first = ["--min-shapes", "x:1x2", "--opt-shapes", "x:1x4", "--max-shapes", "x:1x8"]
    second = ["--minShapes=x:2x2", "--optShapes='x':4x4", "--maxShapes=x:8X8"]
    built = run_json(
        "build", "wide.onnx", "-o", "w.engine", *first, *second, "--workspace", "1024B"
    )
    assert built["bytes"] == Path("w.engine").stat().st_size
    found = run_json("inspect", "w.engine")
    assert found["tensors"] == [
        {"index": 0, "name": "x", "direction": "input", "dtype": "float32", "shape": [-1, -1]},
        {"index": 1, "name": "y", "direction": "output", "dtype": "float32", "shape": [-1, -1]},
    ]
    assert found["profiles"][1] == {
        "x": {"of": "shape", "min": [2, 2], "opt": [4, 4], "max": [8, 8]}
    }
    assert (found["batching"]["enabled"], found["graphs"]["enabled"]) == (True, True)
    assert found["memory"]["buffers"] == 2 * 8 * 8 * 4
    text = run("inspect", "w.engine").stdout
    for line in ("1  output  'y'  float32  (-1, -1)", "1  'x'  (2..8, 2..8)  tuned for (4, 4)"):
        assert line in text


def test_opt_alone_is_an_exact_shape(simulated):
    assert (
        "Wrote w.engine" in run("build", "wide.onnx", "-o", "w.engine", "--opt-shapes=x:2x3").stdout
    )
    assert run_json("inspect", "w.engine")["profiles"][0]["x"]["min"] == [2, 3]


def test_onnx_is_inspected_with_no_gpu():
    Path("softmax.onnx").write_bytes(models.SOFTMAX_OVER_ROWS)
    assert "off: a row of output 'y' changes" in run("inspect", "softmax.onnx").stdout
    found = run_json("inspect", "wide.onnx")
    assert (found["tensors"][0]["shape"], found["batching"]["enabled"]) == ([-1, -1], True)
    assert [stage["runtime"] for stage in found["stages"]] == ["ONNX Runtime"]
    found = run_json("inspect", "wide.onnx", "--min-shapes", "x:1x1", "--max-shapes", "x:4x9")
    assert (found["batching"]["enabled"], found["memory"]["buffers"]) == (True, 4 * 9 * 4)


def test_a_models_text_stays_text():
    name = "a:0,[bold]\x1b[2J"
    model = onnx.load_from_string(models.double("n, w"))
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    onnx.helper.set_model_props(model, {"note": name})
    Path("odd.onnx").write_bytes(model.SerializeToString())
    for result in (
        run("inspect", "odd.onnx"),
        run("inspect", "odd.onnx", "--opt-shapes", f"'{name}':1x2"),
        run("inspect", f"{name}.onnx", code=1),
    ):
        assert "\x1b" not in result.output
        assert r"a:0,[bold]\x1b[2J" in result.output


@pytest.mark.parametrize("command", [["inspect"], ["verify"], ["build", "-o", "out"]])
@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (b"", "empty"), (models.D[:60], "cannot parse"), (b"text", "ONNX")],
    ids=["missing", "empty", "half", "text"],
)
def test_a_bad_file_exits_with_1(simulated, command, content, message):
    if content is not None:
        Path("bad.onnx").write_bytes(content)
    assert message in run(*command, "bad.onnx", code=1).stderr
    assert run_json(*command, "bad.onnx", code=1)["kind"] == "ModelError"
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--opt-shapes x", "not like"),
        ("--opt-shapes x:1x-2", "not like"),
        ("--opt-shapes x:1,x:2", "twice"),
        ("--min-shapes x:1x2", "needs both"),
        ("--min-shapes x:2x2 --max-shapes x:1x2", "min <= opt"),
        ("--min-shapes x:1 --max-shapes x:2 --max-shapes x:3", "once a profile"),
        ("--state y", "stateN=state"),
        ("--mask m", "need --state"),
        ("--precision int8", "fp16"),
        ("--workspace lots", "2 GiB"),
        ("--device gpu", "cuda"),
        ("--max-batch 0", "--max-batch"),
    ],
)
def test_a_usage_mistake_exits_with_2(flags, message):
    assert message in run("build", "d.onnx", "-o", "out", *flags.split(), code=2).stderr


def test_state_is_checked_by_build_and_counted_by_inspect(simulated):
    assert (
        "would fit are ['x']"
        in run("build", "d.onnx", "-o", "out", "--state", "y=h", code=1).stderr
    )
    assert (
        "--state names the output 'h'" in run("inspect", "d.onnx", "--state", "h=x", code=1).stderr
    )
    memory = run_json("inspect", "d.onnx", "--state", "y=x", "--max-sequences", 3)["memory"]
    assert (memory["sequences"], memory["state"]) == (3, 7 * 16)

"""External weights that are overwritten, as `cp` does, while a model opens or serves."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import asynctrt
from asynctrt import ModelError
from asynctrt.backends import cpu
from tests import models
from tests.simulation.tensorrt import OnnxParser, state

X = np.ones((1, 4), np.float32)
# A Gather's table is not repacked, so ONNX Runtime would read it from the mapped file each time.
OVERWRITES = """
import sys, numpy as np, onnx, asynctrt
from asynctrt.backends import cpu
from tests import models
folder, cpu._FILES_IN_MEMORY = sys.argv[1:]
table = np.arange(1 << 18, dtype="f4")
model = models.model("(int64[n] x) => (float[n] y)", "y = Gather(table, x)", table=table)
proto = onnx.load_from_string(model)
onnx.save(proto, f"{folder}/m.onnx", save_as_external_data=True, location="w")
with asynctrt.open_blocking(f"{folder}/m.onnx", device="cpu") as pool:
    for content in (b"", (-table).tobytes()):
        with open(f"{folder}/w", "wb") as file:
            file.write(content)
        print(pool.infer([200000])["y"].item())
"""


@pytest.mark.parametrize("method", [cpu._FILES_IN_MEMORY, "one that an older version lacks"])
def test_the_cpu_serves_the_weights_that_it_loaded(tmp_path, method):
    command = [sys.executable, "-c", OVERWRITES, tmp_path, method]
    printed = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2])
    assert printed.split() == ["200000.0"] * 2


def test_the_parser_gets_a_copy_that_is_then_removed(simulated, tmp_path, monkeypatch):
    paths, parse = [], OnnxParser.parse
    monkeypatch.setattr(
        OnnxParser, "parse", lambda own, data, path: paths.append(path) or parse(own, data, path)
    )
    with asynctrt.open_blocking(models.save_with_external_weights(tmp_path, 3)) as pool:
        assert pool.infer(X)["y"].tolist() == [[3] * 4]
    assert [Path(path).parent.exists() for path in paths] == [False]


@pytest.mark.parametrize(
    "use",
    [
        models.engine,
        asynctrt.open_blocking,
        lambda path: asynctrt.open_blocking(path, device=["cuda:0", "cuda:1"]),
    ],
    ids=["build", "open", "two GPUs"],
)
def test_weights_that_change_meanwhile_are_refused(simulated, tmp_path, use):
    path = models.save_with_external_weights(tmp_path, 3)
    state.on_build_step = lambda: (tmp_path / "weights.bin").write_bytes(bytes(65))
    with pytest.raises(ModelError, match=r"weights\.bin' has changed"):
        use(path)


def test_a_session_never_opens_other_weights_than_it_was_made_with(tmp_path):
    weights = {"w": np.ones((1, 1, 1), "f4")}
    model = models.model("(float[n, 1, t] x) => (float[n, 1, t] y)", "y = Conv(x, w)", **weights)
    options = {"save_as_external_data": True, "location": "w", "size_threshold": 0}
    onnx.save(onnx.load_from_string(model), tmp_path / "m.onnx", **options)
    with asynctrt.InferenceSession(tmp_path / "m.onnx", device="cpu") as session:
        (tmp_path / "w").write_bytes(np.float32([2, 2]).tobytes())
        with pytest.raises(ModelError, match="has changed"):
            session.run(None, {"x": np.ones((1, 1, 3), "f4")})


def test_a_temporary_folder_that_cannot_be_used_is_named(simulated, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(ModelError, match="TMPDIR"):
        models.engine(models.save_with_external_weights(tmp_path, 3))

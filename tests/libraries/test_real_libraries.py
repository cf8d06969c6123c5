"""What the real libraries can show without a GPU. `make libraries` installs them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import models

ROOT = Path(__file__).parents[2]
FOLDERS = sorted(Path(sys.prefix).glob("libraries/tensorrt-*[0-9]"))
CASES = [
    pytest.param(folder, check, id=f"{folder.name}-{check}")
    for folder in FOLDERS
    for check in ("names", "log", "starts", "plugins", "builds")
    if check not in ("plugins", "builds") or "rtx" in folder.name
]
ABSENT = pytest.param(None, None, marks=pytest.mark.skip(reason="run `make libraries` first"))


@pytest.mark.parametrize(("folder", "check"), CASES or [ABSENT])
def test_tensorrt(folder, check):
    if check == "plugins" and shutil.which("cc") is None:
        pytest.skip("needs a C compiler")
    package = "_".join(folder.name.split("-")[:2])
    result = subprocess.run(
        [sys.executable, "-m", "tests.libraries.probe", check],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(folder), "ASYNCTRT_TENSORRT": package},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("folder", [f for f in FOLDERS if "rtx" in f.name], ids=lambda f: f.name)
def test_the_command_builds_an_engine(folder, tmp_path):
    (tmp_path / "m.onnx").write_bytes(models.UNNAMED_AXES)
    shapes = ["--min-shapes", "x:1x3x48x32", "--max-shapes", "x:4x3x48x192"]
    result = subprocess.run(
        [sys.executable, "-m", "asynctrt", "build", "m.onnx", "-o", "m.engine", "--json", *shapes],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": f"{folder}:{ROOT}", "ASYNCTRT_TENSORRT": "tensorrt_rtx"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["bytes"] == len(plan := (tmp_path / "m.engine").read_bytes())
    assert plan.startswith(b"vtrt")


def test_the_simulated_driver_has_only_real_calls():
    real = pytest.importorskip("cuda.bindings.driver")
    from tests.simulation.driver import Driver

    calls = [name[1:] for name in vars(Driver) if name.startswith("_cu")]
    assert len(calls) > 20
    earlier = {name for name in calls if name.endswith("_v2")}
    absent = {"cuMemcpyBatchAsync"} if real.CUDA_VERSION < 13000 else earlier
    assert {name for name in calls if not hasattr(real, name)} <= absent


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_the_kernels_assemble(architecture, tmp_path):
    ptxas = shutil.which("ptxas") or shutil.which("ptxas", path="/usr/local/cuda/bin")
    if ptxas is None:
        pytest.skip("needs the CUDA toolkit's ptxas")
    source, binary = ROOT / "asynctrt/memory/kernels.ptx", tmp_path / "kernels.cubin"
    subprocess.run([ptxas, f"-arch={architecture}", source, "-o", binary], check=True)
    assert b"copy_pieces" in binary.read_bytes()


def test_every_remedy_is_for_a_real_error():
    real = pytest.importorskip("cuda.bindings.driver")
    from asynctrt.cuda.driver import _REMEDIES

    later = {"CALL_REQUIRES_NEWER_DRIVER"} if real.CUDA_VERSION < 13000 else set()
    assert {name for name in _REMEDIES if not hasattr(real.CUresult, f"CUDA_ERROR_{name}")} <= later

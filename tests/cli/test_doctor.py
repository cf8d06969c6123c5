import re
from pathlib import Path

import pytest

from tests.cli.conftest import run, run_json

SOUND = {"cuda-bindings": "13.0.1", "tensorrt-cu13": "10", "onnx": "1", "onnxruntime": "1"}
SOUND["onnx-ir"] = "1"


@pytest.fixture
def installed(monkeypatch):
    packages = dict(SOUND)
    monkeypatch.setattr("asynctrt.cli.doctor.version_of", packages.get)
    monkeypatch.setattr("asynctrt.cli.doctor.IS_COMPILED", True)
    return packages


def problems(code):
    checks = run_json("doctor", code=code)["checks"]
    return {check["subject"]: check["fix"] for check in checks if check["status"] != "ok"}


def test_the_version_is_the_projects():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    (version,) = re.findall(r'^version = "(.*)"', project, re.MULTILINE)
    assert run("--version").stdout == f"asynctrt {version}\n"


def test_the_list_of_commands_cuts_no_summary_short():
    summaries = run("--help").stdout.partition("Commands:")[2]
    assert ("doctor" in summaries, "..." in summaries) == (True, False)


def test_a_sound_machine(simulated, installed):
    assert problems(0) == {}
    assert "GPU cuda:1" in run("doctor").stdout
    assert "cuDevicePrimaryCtxRetain" not in simulated.calls


def test_plain_python_is_only_a_warning(simulated, installed, monkeypatch):
    monkeypatch.setattr("asynctrt.cli.doctor.IS_COMPILED", False)
    assert "C compiler" in problems(0)["request code"]


def test_packages_that_are_newer_than_the_driver(simulated, installed):
    simulated.version = 12040
    found = problems(1)
    assert list(found) == ["cuda-python", "TensorRT"]
    assert '"cuda-python<13"' in found["cuda-python"]
    assert "by tensorrt-cu12" in found["TensorRT"]
    assert "Fix: pip install" in run("doctor", code=1).stdout


@pytest.mark.parametrize(
    ("simulated", "change", "subject", "fix", "code"),
    [
        ("tensorrt", {"device_count": 0}, "GPU", "CUDA_VISIBLE_DEVICES", 1),
        ("tensorrt", {"version": 11080}, "driver", "525", 1),
        ("tensorrt", {"capability": (6, 1)}, "GPU cuda:0", "newer GPU", 1),
        ("tensorrt_rtx", {"capability": (9, 0)}, "GPU cuda:0", "asynctrt verify", 0),
        ("tensorrt_lean", {}, "TensorRT", "asynctrt[tensorrt]", 0),
        (None, {}, "TensorRT", "asynctrt[rtx]", 1),
    ],
    indirect=["simulated"],
)
def test_each_mismatch_has_its_fix(simulated, installed, change, subject, fix, code):
    vars(simulated).update(change)
    assert fix in problems(code)[subject]


def test_missing_extras_and_an_unusable_cache_are_warnings(simulated, installed, monkeypatch):
    del installed["onnx"]
    monkeypatch.setenv("ASYNCTRT_CACHE", "d.onnx/cache")
    assert list(problems(0)) == ["ONNX Runtime", "cache"]

"""Ray brings threads, signal handlers and its own `sys.path`, so its tests run in a subprocess."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="Ray is not installed")
@pytest.mark.timeout(900)
def test_serve_and_data_on_a_local_ray(tmp_path):
    # To a file, since a pipe would stay open for as long as any process that inherits it.
    with (tmp_path / "log").open("w") as log:
        status = subprocess.call(
            [sys.executable, "-m", "pytest", "-q", "--disable-warnings", "tests/serving/on_ray.py"],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            stdout=log,
            stderr=log,
        )
    assert status == 0, (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("module", "needs", "extra"),
    [("ray", "ray", "ray"), ("prometheus", "prometheus_client", "metrics")],
)
def test_a_missing_extra_is_named(module, needs, extra):
    code = f"import sys; sys.modules[{needs!r}] = None; import asynctrt.{module}"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.stderr.endswith(f"pip install 'asynctrt[{extra}]'\n")

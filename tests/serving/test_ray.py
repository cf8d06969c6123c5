"""Ray brings threads, signal handlers and its own `sys.path`, so its tests run in a subprocess."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Another release might not heed the private settings by which local_ray.py keeps it on loopback.
HAS_KNOWN_RAY = any(ray.version.startswith("2.61.") for ray in metadata.distributions(name="ray"))


@pytest.mark.skipif(not HAS_KNOWN_RAY, reason="needs Ray 2.61, which needs Python 3.11 or later")
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("module", "device"),
    [
        ("on_ray", "cpu"),
        ("on_two_nodes", "cpu"),
        pytest.param("on_two_nodes", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_serve_and_data_on_a_local_ray(tmp_path, module, device):
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    # To a file, since a pipe would stay open for as long as any process that inherits it.
    with (tmp_path / "log").open("w") as log:
        status = subprocess.call(
            [
                sys.executable,
                "-m",
                "pytest",
                "-qs",
                "--disable-warnings",
                f"tests/serving/{module}.py",
            ],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": path, "DEVICE": device},
            stdout=log,
            stderr=log,
        )
    assert status == 0, (tmp_path / "log").read_text()


def test_the_module_imports_with_any_ray():
    if not any(metadata.distributions(name="ray")):
        pytest.skip("Ray is not installed")
    subprocess.run([sys.executable, "-c", "import asynctrt.ray"], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("module", "needs", "extra"),
    [("ray", "ray", "ray"), ("prometheus", "prometheus_client", "metrics")],
)
def test_a_missing_extra_is_named(module, needs, extra):
    code = f"import sys; sys.modules[{needs!r}] = None; import asynctrt.{module}"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.stderr.endswith(f'pip install "asynctrt[{extra}]"\n')

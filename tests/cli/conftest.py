import json

import pytest
from typer.testing import CliRunner

from asynctrt.cli.main import app
from tests import models


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "d.onnx").write_bytes(models.D)
    (tmp_path / "wide.onnx").write_bytes(models.double("n, w"))


def run(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def run_json(*arguments, code=0):
    found = json.loads(run(*arguments, "--json", code=code).stdout)
    assert found["version"] == 1
    return found

"""The things that may be passed as a model, besides a file."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import asynctrt
from asynctrt import InputError, ModelError
from tests import models
from tests.models import D, rows
from tests.pool.checks import assert_close, assert_doubled
from tests.serving.conftest import GPU

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU.marks)])


@pytest.fixture
def torch():
    pytest.importorskip("onnxscript")
    return pytest.importorskip("torch")


@pytest.fixture
def network(torch):
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.drop, self.gain = torch.nn.Linear(4, 3), torch.nn.Dropout(), 2.0

        def forward(self, x, shift=None):
            y = self.drop(self.layer(x)) * self.gain
            return {"scores": y if shift is None else y + shift, "total": y.sum(-1)}

    torch.manual_seed(0)
    return Network()


def check(pool, network, torch, **inputs):
    with torch.no_grad():
        wanted = network.eval()(**{name: torch.from_numpy(own) for name, own in inputs.items()})
    for found, own in zip(pool.infer(inputs).values(), wanted.values(), strict=True):
        assert_close(found, own.numpy(), rtol=3e-3, atol=3e-2)


def test_a_model_proto():
    with asynctrt.open_blocking(onnx.load_from_string(D), device="cpu") as pool:
        assert_doubled(pool.infer(rows(1)), rows(1))


def test_a_file_on_the_hub_comes_with_its_weights(tmp_path, monkeypatch):
    asked = []

    def download(repository, file, revision):
        asked.append((repository, file, revision))
        if not (tmp_path / file).exists():
            raise OSError("it is not there")
        return str(tmp_path / file)

    (tmp_path / "onnx").mkdir()
    models.save_with_external_weights(tmp_path / "onnx", 3)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: ["none.onnx"])
    with asynctrt.open_blocking(Path("hf://org/name@v2/onnx/external.onnx"), device="cpu") as pool:
        assert pool.infer(rows(1))["y"][0, 0] == 3000
    assert asked == [
        ("org/name", f"onnx/{file}", "v2") for file in ("external.onnx", "weights.bin")
    ]
    with pytest.raises(ModelError, match=r"cannot download 'none\.onnx'.*not there"):
        asynctrt.open_blocking("hf://org/name/none.onnx")
    with pytest.raises(InputError, match="is not like hf://org/name"):
        asynctrt.open_blocking("hf://org")


@DEVICES
def test_a_module_has_free_rows_and_the_axes_of_shapes(network, torch, device):
    example = {"x": torch.ones(1, 1, 4), "shift": torch.ones(1, 1, 3)}
    shapes = {"x": ((1, 1, 4), (8, 9, 4))}
    with asynctrt.open_blocking(network, example=example, shapes=shapes, device=device) as pool:
        assert (list(pool.inputs), list(pool.outputs)) == (["x", "shift"], ["scores", "total"])
        assert (bool(pool.batching), network.training, network.drop.training) == (True, True, True)
        check(pool, network, torch, x=rows(0, 15).reshape(3, 5, 4), shift=np.ones((3, 1, 3), "f"))


def test_a_module_is_exported_again_only_if_it_has_changed(network, torch, tmp_path, monkeypatch):
    exports, export = [], torch.onnx.export
    monkeypatch.setattr(torch.onnx, "export", lambda *a, **k: exports.append(1) or export(*a, **k))

    def exports_after_an_open():  # On zeros, the weights do not show in the answer.
        with asynctrt.open_blocking(
            network, example=np.zeros((2, 4), "f"), cache=tmp_path, device="cpu"
        ) as pool:
            check(pool, network, torch, x=rows(0, 3))
        return len(exports)

    assert (exports_after_an_open(), exports_after_an_open()) == (1, 1)
    network.layer.weight.data[0, 0] += 1
    assert exports_after_an_open() == 2
    network.gain = 3.0
    assert exports_after_an_open() == 3


@DEVICES
def test_torchs_exports(network, torch, tmp_path, device):
    program = torch.export.export(network.eval(), (torch.ones(1, 4),))
    torch.export.save(program, tmp_path / "network.pt2")
    for model in (program, tmp_path / "network.pt2", torch.onnx.export(program, verbose=False)):
        with asynctrt.open_blocking(model, device=device) as pool:
            assert pool.batching
            check(pool, network, torch, x=rows(0))


def test_mistakes(network, torch, tmp_path):
    with pytest.raises(InputError, match="needs example="):
        asynctrt.open_blocking(network)
    with pytest.raises(ModelError, match="cannot be called on example="):
        asynctrt.open_blocking(network, example=torch.ones(1, 5))
    (tmp_path / "bad.pt2").write_bytes(b"no archive")
    with pytest.raises(ModelError, match=r"cannot load.*bad\.pt2"):
        asynctrt.open_blocking(tmp_path / "bad.pt2")

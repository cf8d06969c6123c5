"""Packages make their own sessions, and give the results they give without us."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from tests.session.conftest import onnxruntime
from tests.session.users import USERS

DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.timeout(500)])]
LINES = ["Hello world", "Invoice 2048", "Total due 37"]
MINILM = "Xenova/all-MiniLM-L6-v2"
MINILM_VARIABLE = "ASYNCTRT_TEST_MINILM"  # A folder with these files, for want of a network.
MINILM_FILES = [
    "onnx/model.onnx",
    *(f"{name}.json" for name in ("config", "tokenizer", "tokenizer_config", "special_tokens_map")),
]


def page():
    cv2 = pytest.importorskip("cv2")
    image = np.full((224, 352, 3), 255, np.uint8)
    for number, line in enumerate(LINES):
        place = (20, 55 + 65 * number)
        cv2.putText(image, line, place, cv2.FONT_HERSHEY_SIMPLEX, 1.2, (0, 0, 0), 2, cv2.LINE_AA)
    return image


@pytest.mark.parametrize("where", DEVICES)
def test_rapidocr_reads_the_same_text(where, swap_in):
    rapidocr = pytest.importorskip("rapidocr")
    from rapidocr.inference_engine.onnxruntime import main

    def read():  # By default it would enlarge the page to 736 pixels.
        return rapidocr.RapidOCR(params={"Det.limit_side_len": 224})(page())

    wanted = read()
    # TensorRT-RTX takes seconds for each size of batch, and gets these models wrong in fp32.
    sessions = swap_in(main, device=where, max_batch=2, streams=1, precision="fp16")
    found = read()
    assert list(found.txts) == list(wanted.txts) == LINES
    np.testing.assert_allclose(found.boxes, wanted.boxes, rtol=0, atol=0 if where == "cpu" else 2)
    np.testing.assert_allclose(found.scores, wanted.scores, atol=1e-4 if where == "cpu" else 2e-2)
    assert [session.pool.device.partition(":")[0] for session in sessions] == [where] * 3


def minilm_folder():
    if folder := os.environ.get(MINILM_VARIABLE):
        return folder
    hub = pytest.importorskip("huggingface_hub")
    return str(Path([hub.hf_hub_download(MINILM, name) for name in MINILM_FILES][-1]).parent)


@pytest.mark.parametrize("where", DEVICES)
def test_fastembed_gives_the_same_vectors(where, swap_in, tmp_path):
    fastembed = pytest.importorskip("fastembed")
    from fastembed.common.model_description import ModelSource, PoolingType

    embedding, name, folder = fastembed.TextEmbedding, f"{MINILM}-{where}", minilm_folder()
    embedding.add_custom_model(
        name, PoolingType.MEAN, True, ModelSource(hf=MINILM), 384, model_file=MINILM_FILES[0]
    )

    def load():
        return embedding(name, str(tmp_path), specific_model_path=folder)

    texts = [f"{line}, and then " * count for line in LINES for count in (1, 2, 5)]
    wanted = list(load().embed(texts))
    sessions = swap_in(onnxruntime, device=where, max_batch=4, streams=1)
    model, error = load(), 1e-5 if where == "cpu" else 1e-3
    np.testing.assert_allclose(list(model.embed(texts)), wanted, atol=error)
    with ThreadPoolExecutor(4) as threads:
        alone = list(threads.map(lambda text: next(iter(model.embed(text))), texts))
    np.testing.assert_allclose(alone, wanted, atol=error)
    (session,) = sessions
    assert session.pool.device.startswith(where)
    assert session.pool.batching
    assert session.pool.statistics().answered > len(texts)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("name", USERS)
def test_a_package_runs_unchanged(name, where, tmp_path):
    if find_spec(name) is None:
        pytest.skip(f"{name} is not installed")
    paths = os.pathsep.join([*sys.path, str(Path(__file__).parents[2])])

    def answer(device):
        command = [sys.executable, "-m", "tests.session.users", name, device]
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths}, check=True)
        return np.load(tmp_path / "answer.npy")

    wanted = answer("theirs")
    assert wanted.any()
    error = 0.05 if name == "kokoro_onnx" else 1e-5 if where == "cpu" else 1e-2
    np.testing.assert_allclose(answer(where), wanted, atol=error * np.abs(wanted).max())

"""Real models of each kind, against sentence-transformers."""

import os
import shutil

import numpy as np
import pytest

import asynctrt
from tests.text.folders import write

TEXTS = [
    "A man is eating food.",
    "",
    "  Überraschung, naïve café! 你好，世界 🙂\n",  # noqa: RUF001
    "The quick brown fox jumps over the lazy dog. " * 90,
    *("It rained all day, " * count + "so we stayed in." for count in range(1, 30, 4)),
]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
FOLDERS_VARIABLE = "ASYNCTRT_TEST_TEXT_MODELS"  # Each is under its last name, with no network.
GPU = pytest.mark.gpu
DEVICES = [
    ("cpu", None),
    pytest.param("cuda", None, marks=GPU),
    pytest.param("cuda", "fp16", marks=GPU),
]

pytestmark = [pytest.mark.timeout(900), pytest.mark.parametrize(("device", "precision"), DEVICES)]


@pytest.fixture
def library():
    return pytest.importorskip("sentence_transformers")


def fetched(name):
    if folders := os.environ.get(FOLDERS_VARIABLE):
        if not os.path.isdir(folder := f"{folders}/{name.rpartition('/')[2]}"):
            pytest.skip(f"{name} is not there")
        return folder
    try:
        return pytest.importorskip("huggingface_hub").snapshot_download(name)
    except Exception:  # The hub's errors have no class in common.
        pytest.skip(f"{name} cannot be downloaded")


def assert_alike(library, folder, device, precision, prompt=None):
    theirs = library.SentenceTransformer(str(folder), device="cpu").float()
    wanted = theirs.encode(TEXTS, prompt_name=prompt)
    with asynctrt.open_blocking(folder, device=device, precision=precision, streams=1) as pool:
        found = pool.infer({"text": TEXTS} | ({"prompt": prompt} if prompt else {}))["embedding"]
        assert (bool(pool.batching), bool(pool.buckets), len(pool.stages)) == (True, True, 2)
    sizes = [np.linalg.norm(own, axis=1) for own in (found, wanted)]
    assert ((found * wanted).sum(1) / sizes[0] / sizes[1]).min() > (0.999 if precision else 0.9999)
    np.testing.assert_allclose(*sizes, rtol=1e-2)


@pytest.mark.parametrize(
    "name",
    [
        MINILM,
        "intfloat/e5-small-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "sentence-transformers/distiluse-base-multilingual-cased-v2",
    ],
)
def test_published_embedders(library, name, device, precision):
    assert_alike(library, fetched(name), device, precision)


@pytest.mark.parametrize(
    ("name", "pooling"),
    [(MINILM, "cls"), (MINILM, "mean"), ("distilbert/distilgpt2", "lasttoken")],
)
def test_other_poolings_with_a_prompt(library, name, pooling, device, precision, tmp_path):
    folder = shutil.copytree(fetched(name), tmp_path / "model")
    modules = [("Transformer", ""), ("Pooling", "1_Pooling")]
    files = {
        "modules.json": [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (kind, path) in enumerate(modules)
        ],
        "1_Pooling/config.json": {
            "embedding_dimension": 384,
            "pooling_mode": pooling,
            "include_prompt": pooling != "mean",
        },
        "sentence_bert_config.json": {"max_seq_length": 96, "do_lower_case": False},
        "config_sentence_transformers.json": {"prompts": {"query": "Find this: "}},
    }
    if pooling == "lasttoken":
        files["tokenizer_config.json"] = {"pad_token": "<|endoftext|>"}
    assert_alike(library, write(folder, files), device, precision, "query")


def test_a_reranker(library, device, precision):
    folder, query = fetched("cross-encoder/ms-marco-MiniLM-L6-v2"), "What was the weather like?"
    pairs = [*((query, text) for text in TEXTS), (TEXTS[3], TEXTS[3] * 9)]
    wanted = library.CrossEncoder(folder, device="cpu").float().predict(pairs)
    with asynctrt.open_blocking(folder, device=device, precision=precision, streams=1) as pool:
        found = pool.infer(dict(zip(("query", "text"), zip(*pairs, strict=True), strict=True)))
    np.testing.assert_allclose(found["score"], wanted, atol=1e-3 if device == "cpu" else 0.1)

"""The real models, their inputs, and ONNX Runtime's answers in fp32.

`python -m tests.benchmarks.assets FOLDER` makes them ahead, for a GPU machine with no network.
"""

import functools
import re
import sys
from pathlib import Path

import numpy as np

import asynctrt
from examples import resnet50
from tests.benchmarks.exporting import from_wheels

MINILM = "Xenova/all-MiniLM-L6-v2"
MINILM_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
MOST_TOKENS = 64
SENTENCES = [
    "Hello.",
    "A cat sat on the windowsill.",
    "The cup of coffee had gone cold by the time the build finished.",
    "Requests that arrive while every stream is busy wait together, and leave as one batch.",
    "Light from the nearest star takes more than four years to reach us, so every picture of "
    "the night sky is a picture of many different pasts laid on top of one another.",
]


def prepare(folder):
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "resnet50.npz").exists():
        _prepare_resnet(folder)
    if not (folder / "minilm.npz").exists():
        _prepare_minilm(folder)
    if not (folder / "sentences.npy").exists():
        _prepare_sentences(folder)
    if not (folder / "detector.onnx").exists():
        from_wheels(folder)


def _prepare_resnet(folder):
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from PIL import Image
    from safetensors.numpy import load_file
    from skimage import data

    weights = load_file(hf_hub_download(resnet50.REPOSITORY, "model.safetensors"))
    (folder / "resnet50.onnx").write_bytes(resnet50.export(weights, np.float16))
    photos = [Image.fromarray(photo) for photo in (data.chelsea(), data.coffee())]
    images = np.concatenate([resnet50.preprocess(photo) for photo in photos])
    session = onnxruntime.InferenceSession(resnet50.export(weights, np.float32))
    np.savez(folder / "resnet50.npz", images=images, logits=session.run(None, {"image": images})[0])


def _prepare_minilm(folder):
    import onnx
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from tokenizers import Tokenizer

    path = hf_hub_download(MINILM, "onnx/model.onnx")
    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), folder / "minilm.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    session = onnxruntime.InferenceSession(path)
    arrays = {}
    for index, sentence in enumerate(SENTENCES):
        encoding = tokenizer.encode(sentence)
        ids = np.array([encoding.ids[: sum(encoding.attention_mask)]], np.int64)
        arrays[f"ids{index}"] = ids
        arrays[f"hidden{index}"] = session.run(None, minilm_feed(ids))[0]
    np.savez(folder / "minilm.npz", **arrays)


def _prepare_sentences(folder):
    """The tokens of sentences from the Python reference that pydoc carries, padded with zeros."""
    from pydoc_data.topics import topics

    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.enable_padding(length=MOST_TOKENS)
    text = " ".join(" ".join(topics.values()).split())
    prose = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z]* [\w ,;'\"()-]+\.(?= [A-Z])", text)))
    encoded = [e.ids for e in tokenizer.encode_batch(prose) if len(e.ids) == MOST_TOKENS]
    chosen = np.random.default_rng(0).permutation(encoded)[: len(encoded) // 32 * 32]
    np.save(folder / "sentences.npy", chosen.astype(np.int64))


def resnet_images(folder, count, dtype=np.uint8):
    """Distinct requests. The first two are the cat and the coffee."""
    photos = np.load(folder / "resnet50.npz")["images"].astype(dtype)
    return [np.roll(photos[None, index % 2], index // 2, axis=2) for index in range(count)]


@functools.cache
def resnet_plan(folder, dtype=np.uint8):
    import onnx

    model = onnx.load(folder / "resnet50.onnx")
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    model.graph.input[0].type.tensor_type.elem_type = element
    return asynctrt.build(model.SerializeToString(), progress=False)


def minilm_feed(ids):
    return dict(zip(MINILM_INPUTS, (ids, np.ones_like(ids), np.zeros_like(ids)), strict=True))


def sentences(folder):
    ids = np.load(folder / "sentences.npy")
    return [minilm_feed(row[None, : np.count_nonzero(row)].copy()) for row in ids]


if __name__ == "__main__":
    prepare(Path(sys.argv[1]))

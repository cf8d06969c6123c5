"""Packages that make their own sessions, each used as its manual shows.

`python -m tests.session.users NAME DEVICE` writes NAME's answer to answer.npy. With the device
"theirs", ONNX Runtime gives it. The models whose weights cannot be had are small stand-ins.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import onnxruntime

import asynctrt
from tests import models

RANDOM, WHISPER = np.random.default_rng(0), "Xenova/whisper-tiny"
WHISPERS_FILES = ["onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx", "*.json"]


def insightface():
    from insightface.model_zoo import get_model

    model = models.model(
        "(float[n, 3, 112, 112] data) => (float[n, 8] fc1)",
        "c = Conv<strides = [16, 16]>(data, w) p = GlobalAveragePool(c) fc1 = Flatten(p)",
        w=RANDOM.normal(size=(8, 3, 3, 3)).astype("f"),
    )
    Path("faces.onnx").write_bytes(model)
    (recogniser := get_model("faces.onnx")).prepare(ctx_id=-1)
    recogniser.session = pickle.loads(pickle.dumps(recogniser.session))
    return recogniser.get_feat(list(RANDOM.integers(0, 256, (3, 112, 112, 3), np.uint8)))


def optimum():
    import torch
    from huggingface_hub import snapshot_download
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq

    model = ORTModelForSpeechSeq2Seq.from_pretrained(
        snapshot_download(WHISPER, allow_patterns=WHISPERS_FILES), subfolder="onnx"
    )
    features = torch.from_numpy(RANDOM.normal(0, 0.3, (2, 80, 3000)).astype("f"))
    return model.generate(features, min_new_tokens=8, max_new_tokens=8, language="en").numpy()


def kokoro_onnx():
    """Its vocoder adds noise, so the answer is how loud each quarter of the sound is."""
    from huggingface_hub import hf_hub_download
    from kokoro_onnx import Kokoro

    np.savez("voices.npz", own=RANDOM.normal(0, 0.1, (510, 1, 256)).astype("f"))
    model = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    sound, _ = Kokoro(model, "voices.npz").create("Good morning.", "own", trim=False)
    return np.array([part.std() for part in np.array_split(sound.ravel(), 4)])


def onnx_asr():
    from huggingface_hub import snapshot_download
    from onnx_asr import load_model

    model = load_model("whisper", snapshot_download(WHISPER, allow_patterns=WHISPERS_FILES))
    tone = np.sin(np.arange(16000, dtype="f") / 9)
    return np.array(list(model.recognize(tone, language="en").encode()))


def ultralytics():
    import torch
    from ultralytics import YOLO

    torch.manual_seed(0)
    model = YOLO(YOLO("yolo11n.yaml").export(format="onnx", imgsz=160, simplify=False))
    picture = RANDOM.integers(0, 256, (120, 160, 3), np.uint8)
    return model(picture, conf=1e-6, imgsz=160)[0].boxes.conf.numpy()


USERS = {user.__name__: user for user in (insightface, optimum, kokoro_onnx, onnx_asr, ultralytics)}

if __name__ == "__main__":
    name, device, made = *sys.argv[1:], []

    class Session(asynctrt.InferenceSession):
        def __init__(self, *arguments, **options):
            made.append(self)
            super().__init__(*arguments, **options | {"device": device})

    if device != "theirs":
        onnxruntime.InferenceSession = Session
    np.save("answer.npy", USERS[name]())
    assert device == "theirs" or any(own.pool and own.pool.statistics().answered for own in made)

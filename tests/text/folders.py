"""Small text models, whose words are numbers, and their answers in numpy."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests import models

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "ask", *map(str, range(40))]
RANDOM, LIMIT = np.random.default_rng(0), 20
TABLE = RANDOM.integers(-8, 9, (len(WORDS), 4)).astype("f")
DENSE = RANDOM.normal(0, 0.1, (3, 4)).astype("f")
TOKENS = "int64[n, t] input_ids, int64[n, t] attention_mask, int64[n, t] token_type_ids"
STATES = """
    words = Gather(table, input_ids)
    kinds = Cast<to = 1>(token_type_ids)
    second = Unsqueeze(kinds, last)
    hidden = Add(words, second)
"""
SCORE = """
    shown = Cast<to = 1>(attention_mask)
    weights = Unsqueeze(shown, last)
    kept = Mul(hidden, weights)
    total = ReduceSum<keepdims = 0>(kept, one)
    logits = ReduceMean(total, one)
"""


def tokenizer():
    def piece(name, kind):
        return {"Sequence" if name in "AB" else "SpecialToken": {"id": name, "type_id": kind}}

    single = [piece(name, 0) for name in ("[CLS]", "A", "[SEP]")]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": n, "content": word, "special": True, **flags} for n, word in enumerate(WORDS[:4])
        ],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {
            "type": "WordLevel",
            "vocab": {word: n for n, word in enumerate(WORDS)},
            "unk_token": "[UNK]",
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, piece("B", 1), piece("[SEP]", 1)],
            "special_tokens": {
                word: {"id": word, "ids": [WORDS.index(word)], "tokens": [word]}
                for word in WORDS[2:4]
            },
        },
    }


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (folder / name).write_bytes(data)
    return folder


def _common(model, limit, **config):
    return {
        "onnx/model.onnx": model,
        "config.json": {"model_type": "toy", **config},
        "tokenizer.json": tokenizer(),
        "tokenizer_config.json": {"model_max_length": limit, "pad_token": "[PAD]"},
    }


def embedder(folder, pooling=None, after=(), limit=LIMIT, factor=1, **settings):
    signature = f"({TOKENS}) => (float[n, t, 4] hidden)"
    files = _common(
        models.model(signature, STATES, table=TABLE * factor, last=np.int64([2])), limit
    )
    kinds = ["Transformer", "Pooling", *after]
    files["modules.json"] = [
        {"type": f"sentence_transformers.models.{kind}", "path": f"{n}_{kind}" * bool(n)}
        for n, kind in enumerate(kinds)
    ]
    files["1_Pooling/config.json"] = pooling or {"pooling_mode_mean_tokens": True}
    files["2_Dense/config.json"] = {"activation_function": "torch.nn.modules.activation.Tanh"}
    write(folder, files | {"config_sentence_transformers.json": settings})
    weights = {"linear.weight": DENSE, "linear.bias": np.ones(3, "f")}
    save_file(weights, folder / "2_Dense/model.safetensors")
    return folder


def reranker(folder):
    constants = {"table": TABLE / 8, "last": np.int64([2]), "one": np.int64([1])}
    model = models.model(f"({TOKENS}) => (float[n, 1] logits)", STATES + SCORE, **constants)
    named = {"architectures": ["ToyForSequenceClassification"], "id2label": {"0": "a"}}
    return write(folder, _common(model, LIMIT, **named))


def text(number, length=None):
    length = number % 17 if length is None else length
    return " ".join(str((number + 7 * place) % 40) for place in range(length))


def states(words, limit=LIMIT):
    return TABLE[[2, *map(WORDS.index, words.split()[: limit - 2]), 3]]


def means(texts, limit=LIMIT):
    return np.stack([states(words, limit).mean(0) for words in texts])


def logit(query, words):
    second = TABLE[[*map(WORDS.index, words.split()), 3]] / 8 + 1
    return (states(query).sum(0) / 8 + second.sum(0)).mean()

"""What a text model's folder says of itself, in the files of sentence-transformers."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.numpy import load_file

from asynctrt.errors import ModelError
from asynctrt.graph.hub import Files
from asynctrt.spec import Array

_OLD_POOLINGS = {"cls_token": "cls", "mean_tokens": "mean", "lasttoken": "last"}
_POOLINGS = {"cls": "cls", "mean": "mean", "lasttoken": "last"}
_ACTIVATIONS = ("Identity", "Tanh", "Sigmoid", "ReLU")
_NO_LIMIT = 1 << 20  # transformers writes 1e30 for that.
# These number their positions from 2.
_LIKE_ROBERTA = ("roberta", "xlm-roberta", "camembert", "mpnet")


class Layer(NamedTuple):
    """After the pooling: a product and a bias, if it has weights, and then an operator."""

    operator: str
    weight: Array | None = None
    bias: Array | None = None


@dataclass(frozen=True)
class TextModel:
    files: Files
    """The transformer's and the tokenizer's."""
    pooling: str | None
    """A reranker has none."""
    pools_prompt: bool
    layers: list[Layer]
    width: int | None
    """To which an embedding is cut."""
    limit: int
    pad_token: str | None
    cuts_left: bool
    lowers: bool
    prompts: Mapping[str, str]
    default_prompt: str


def read_folder(files: Files, pooling: str | None) -> TextModel:
    try:
        return _read(files, pooling)
    except (AttributeError, LookupError, TypeError) as error:
        raise ModelError(f"{files} has a setting that cannot be read: {error!r}") from None


def _read(files: Files, pooling: str | None) -> TextModel:
    modules = [
        (own["type"].rpartition(".")[2], files.inner(own["path"]))
        for own in _json(files, "modules.json") or [{"type": "Transformer", "path": ""}]
    ]
    (first, own), *rest = modules
    if first != "Transformer" or not (config := _json(own, "config.json")):
        raise ModelError(f"{files} is no text model: it has no transformer's config.json")
    settings = _json(files, "config_sentence_transformers.json")
    words, lengths = (_json(own, f"{name}_config.json") for name in ("tokenizer", "sentence_bert"))
    pools_prompt, layers = True, []
    is_reranker = any("ForSequenceClassif" in name for name in config.get("architectures") or ())
    for kind, module in rest:
        if kind == "Pooling":
            chosen = _json(module, "config.json")
            pooling = pooling or _pooling(chosen, files)
            pools_prompt = chosen.get("include_prompt", True)
        elif kind in ("Dense", "Normalize"):
            layers.append(_dense(module) if kind == "Dense" else Layer(kind))
        elif kind != "Dropout":
            raise ModelError(f"{files} has a {kind} module, which a pool cannot run")
    if is_reranker and not pooling:
        layers.append(Layer(_reranker_activation(config, settings)))
    elif not pooling:
        raise ModelError(
            f"{files} does not say how to pool its tokens; pass pooling='mean', 'cls' or 'last'"
        )
    pad, prompts = words.get("pad_token"), settings.get("prompts") or {}
    return TextModel(
        files=own,
        pooling=pooling,
        pools_prompt=pools_prompt,
        layers=layers,
        width=settings.get("truncate_dim"),
        limit=lengths.get("max_seq_length") or _limit(config, words, files),
        pad_token=pad["content"] if isinstance(pad, dict) else pad,
        cuts_left=words.get("truncation_side") == "left",
        lowers=bool(lengths.get("do_lower_case")),
        prompts=prompts,
        default_prompt=prompts.get(settings.get("default_prompt_name")) or "",
    )


def _json(files: Files, name: str) -> Any:
    if (path := files.find(name)) is None:
        return {}
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {name} of {files}: {error}") from None


def _pooling(config: Mapping[str, Any], files: Files) -> str:
    prefix = "pooling_mode_"
    modes = [
        key.removeprefix(prefix) for key, on in config.items() if key.startswith(prefix) and on
    ]
    given = config.get("pooling_mode") or modes
    modes = [given] if isinstance(given, str) else given
    if len(modes) != 1 or not (found := (_OLD_POOLINGS | _POOLINGS).get(modes[0])):
        raise ModelError(f"{files} pools by {modes}, but a pool has only mean, CLS and last token")
    return found


def _limit(config: Mapping[str, Any], words: Mapping[str, Any], files: Files) -> int:
    positions = config.get("max_position_embeddings") or config.get("n_positions") or 0
    ends = (
        words.get("model_max_length"),
        positions - 2 * (config.get("model_type") in _LIKE_ROBERTA),
    )
    if not (known := [int(end) for end in ends if end and 0 < end < _NO_LIMIT]):
        raise ModelError(f"{files} has no limit; set max_seq_length in sentence_bert_config.json")
    return min(known)


def _dense(files: Files) -> Layer:
    config = _json(files, "config.json")
    if config.get("use_residual"):
        raise ModelError(f"{files} is a dense layer with a residual, which a pool cannot run")
    path: Path = files.need("model.safetensors")
    try:
        weights = load_file(path)
    except Exception as error:  # safetensors has no public class for its errors.
        raise ModelError(f"cannot read the weights of {files}: {error}") from None
    operator = _activation(config.get("activation_function") or "Tanh")
    return Layer(operator, weights["linear.weight"].T, weights.get("linear.bias"))


def _reranker_activation(config: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    name = settings.get("activation_fn") or config.get("sentence_transformers", {}).get(
        "activation_fn", config.get("sbert_ce_default_activation_function")
    )
    return _activation(
        name or ("Sigmoid" if len(config.get("id2label", "ab")) == 1 else "Identity")
    )


def _activation(name: str) -> str:
    if (own := name.rpartition(".")[2]) not in _ACTIVATIONS:
        raise ModelError(f"the activation {name!r} is not one of {', '.join(_ACTIVATIONS)}")
    return own.capitalize()

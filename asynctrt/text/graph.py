"""A text model as one graph, from tokens to an embedding or a score, and the ranges for it."""

import json
from dataclasses import replace
from typing import Any

from asynctrt.cache import Cache, entry_name
from asynctrt.errors import InputError, ModelError
from asynctrt.graph import onnx_file, torch_export
from asynctrt.graph.source import Source, file_digest
from asynctrt.options import Options, checks
from asynctrt.planning.lengths import ladder
from asynctrt.policy import POLICY
from asynctrt.spec import Buckets, ShapeRange
from asynctrt.text.folder import TextModel

IDS, MASK, TYPES, POSITIONS = "input_ids", "attention_mask", "token_type_ids", "position_ids"
LOGIT = "logit"
WEIGHTS = "pooling_weights"
"""Each token's share of the embedding, which serves for every kind of pooling."""

_RULES = 1  # Raise this when the same files would be exported otherwise.
_PURPOSE = "exporting a text model that has no ONNX file"
_SHORT, _TIER = 128, 4


def graph_of(model: TextModel, cache: Cache | None) -> Source:
    path = model.files.find("onnx/model.onnx") or model.files.find("model.onnx")
    source = Source(path or _exported(model, cache))
    names = {tensor.name for tensor in source.tensors()[0]}
    if not {IDS, MASK} <= names <= {IDS, MASK, TYPES, POSITIONS}:
        raise ModelError(f"{source} takes {sorted(names)}, not just a tokenizer's ids and mask")
    with onnx_file.using_onnx_ir("opening a text model", f"cannot add the pooling to {source}:"):
        from asynctrt.text.head import with_head

        return source.with_outline(with_head(source.outline, model).SerializeToString())


def with_ranges(options: Options, source: Source, limit: int, pad: int) -> Options:
    """A profile for each fourfold length, so that short texts go in large batches."""
    if options.states_ranges or options.buckets is not None or options.before:
        raise InputError("a text model takes no axes=, shapes=, profiles=, buckets= or before=")
    names, profiles, low, high = [tensor.name for tensor in source.tensors()[0]], [], 1, _SHORT
    while low <= limit:
        high = min(high, limit)
        rows = max(POLICY.batch_tokens // high, 1)
        rows = min(rows, options.max_batch or POLICY.most_rows)
        profiles.append(dict.fromkeys(names, ShapeRange((1, low), None, (rows, high))))
        low, high = high + 1, high * _TIER
    lengths = {*ladder(1, limit), *(own[IDS].max[1] for own in profiles)}
    buckets = Buckets(sorted(lengths), dict.fromkeys(names, 0) | {IDS: pad})
    return replace(options, profiles=tuple(profiles), buckets=checks.buckets("buckets", buckets))


def _exported(model: TextModel, cache: Cache | None) -> bytes:
    """A cached open does not import torch."""
    files, names = model.files, ["model.safetensors"]
    if not files.find(names[0]):
        if (index := files.find("model.safetensors.index.json")) is None:
            raise ModelError(f"{files} has neither onnx/model.onnx nor model.safetensors")
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    paths = [files.need(name) for name in ("config.json", *names)]
    name = entry_name("export", _RULES, model.pooling is None, *map(file_digest, paths))
    if cache and (entry := cache.read(name)):
        return entry[1]
    data = _export(str(paths[0].parent), is_reranker=model.pooling is None)
    if cache:
        cache.write(name, {}, data)
    return data


def _export(folder: str, *, is_reranker: bool) -> bytes:
    torch = onnx_file.require("torch", _PURPOSE, "torch")
    library = onnx_file.require("transformers", _PURPOSE, "torch")
    with torch_export.failing(f"transformers cannot load {folder!r}"):
        config = library.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        kind = library.AutoModelForSequenceClassification if is_reranker else library.AutoModel
        kind = (
            library.AutoModelForTextEncoding
            if config.is_encoder_decoder and not is_reranker
            else kind
        )
        config.use_cache = False
        loaded = kind.from_pretrained(
            folder, config=config, attn_implementation="eager", trust_remote_code=False
        )

    class First(torch.nn.Module):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.model = loaded.float()

        def forward(self, **given: Any) -> Any:
            return self.model(**given)[0]

    ones = torch.ones((2, 9), dtype=torch.int64)
    example = {IDS: ones * 5, MASK: ones}
    example |= {TYPES: ones * 0} if getattr(config, "type_vocab_size", 0) > 1 else {}
    free = dict.fromkeys(example, ShapeRange((1, 1), None, (2, 9)))
    return torch_export.from_module(First(), example, [free], None)

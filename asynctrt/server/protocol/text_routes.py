"""Other servers' routes for text: OpenAI's embeddings, and text-embeddings-inference's rerank."""

import asyncio
from binascii import b2a_base64
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from asynctrt.server.calls import TEXT, Call, Service, Tensor, framed
from asynctrt.server.limits import MOST_TEXTS
from asynctrt.server.protocol.http_routes import Reply
from asynctrt.server.protocol.json_text import checked, parse
from asynctrt.server.refusals import Refusal

_MOST_INPUTS = 2048  # As OpenAI has it.
_ROWS_AT_ONCE = 64
_Texts = Annotated[list[str], Meta(min_length=1, max_length=MOST_TEXTS)]


class _Embed(Struct):
    input: str | Annotated[list[str], Meta(min_length=1, max_length=_MOST_INPUTS)]
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    prompt_name: str | None = None


class _Rerank(Struct):
    query: str
    texts: _Texts
    model: str | None = None
    raw_scores: bool = False
    return_text: bool = False


class _Row(Struct, tag_field="object", tag="embedding", gc=False):
    index: int
    embedding: Any


async def embeddings(service: Service, body: bytes) -> Reply:
    request = parse(await checked(body), _Embed)
    texts = [request.input] if isinstance(request.input, str) else request.input
    inputs = {"text": texts} | ({"prompt": [request.prompt_name]} if request.prompt_name else {})
    model, (vectors, tokens) = await _run(service, request.model, inputs, "embedding", "tokens")
    if (width := request.dimensions or vectors.shape[1]) > vectors.shape[1]:
        raise Refusal(400, f"dimensions is {width}, but the model has {vectors.shape[1]}")
    if width < vectors.shape[1]:  # A vector keeps its length, which is 1 if it was normalised.
        before, vectors = np.linalg.norm(vectors, axis=1, keepdims=True), vectors[:, :width]
        vectors = vectors * (before / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12))
    pieces, is_packed = [b'{"object":"list","data":['], request.encoding_format == "base64"
    for start in range(0, len(vectors), _ROWS_AT_ONCE):
        if start:
            await asyncio.sleep(0)
        some = vectors[start : start + _ROWS_AT_ONCE]
        rows = (
            [b2a_base64(row, newline=False).decode() for row in some]
            if is_packed
            else some.tolist()
        )
        text = msgspec.json.encode(list(map(_Row, range(start, len(vectors)), rows)))
        pieces.append(b"," * bool(start) + text[1:-1])
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), int(tokens.sum()))
    pieces.append(b"]," + msgspec.json.encode({"model": model, "usage": usage})[1:])
    return Reply(200, pieces if len(vectors) > _ROWS_AT_ONCE else [b"".join(pieces)])


async def rerank(service: Service, body: bytes) -> Reply:
    request = parse(await checked(body), _Rerank)
    inputs = {"query": [request.query], "text": request.texts}
    model, (logits,) = await _run(service, request.model, inputs, "logit")
    if logits.ndim > 1:
        raise Refusal(400, f"model {model!r} has several classes, and so no one score")
    scores = logits if request.raw_scores else np.exp(-np.logaddexp(0, -logits))
    ranks = [
        {"index": n, "score": float(scores[n])}
        | ({"text": request.texts[n]} if request.return_text else {})
        for n in np.argsort(-logits, kind="stable").tolist()
    ]
    return Reply(200, [msgspec.json.encode(ranks)])


def refuse_as_openai(refusal: Refusal) -> Reply:
    kind = "invalid_request_error" if refusal.status < 500 else "server_error"
    error = {"message": refusal.message, "type": kind, "param": None, "code": None}
    return Reply(refusal.status, [msgspec.json.encode({"error": error})])


async def _run(
    service: Service, model: str | None, inputs: dict[str, list[str]], *outputs: str
) -> tuple[str, list[Any]]:
    """Clients name a model as the hub does, or not at all."""
    name = model.rpartition("/")[2] if model else await service.ask("text_model", list(inputs))
    tensors = [
        Tensor(key, TEXT, (len(texts),), framed(map(str.encode, texts)))
        for key, texts in inputs.items()
    ]
    answer = await service.infer(Call(name, "", tensors, dict.fromkeys(outputs, 0)))
    return name, [tensor.array() for tensor in answer.outputs]

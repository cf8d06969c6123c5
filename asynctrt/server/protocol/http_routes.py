"""Every HTTP route but inference."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from asynctrt.server.calls import Service
from asynctrt.server.protocol.json_text import checked, parse
from asynctrt.server.protocol.requests import Count
from asynctrt.server.refusals import Refusal

_MODEL = r"/v2/models/([^/]+)(?:/versions/([^/]+))?"
_REGIONS = r"/v2/systemsharedmemory(?:/region/(.+))?"
_CUDA_REGIONS = r"/v2/cudasharedmemory(?:/region/(.+))?"
_ROUTES = [
    (method, re.compile(f"{pattern}/?"), operation)
    for method, pattern, operation in (
        ("POST", f"{_MODEL}/infer", "infer"),
        ("GET", "/v2/health/live", "live"),
        ("GET", "/v2/health/ready", "ready"),
        ("GET", "/v2", "server_metadata"),
        ("GET", "/v2/models/stats()()", "statistics"),
        ("GET", _MODEL, "model_metadata"),
        ("GET", f"{_MODEL}/ready", "model_ready"),
        ("GET", f"{_MODEL}/config", "config"),
        ("GET", f"{_MODEL}/stats", "statistics"),
        ("POST", "/v2/repository/index", "index"),
        ("POST", "/v2/repository/models/([^/]+)/load", "load"),
        ("POST", "/v2/repository/models/([^/]+)/unload", "unload"),
        ("GET", f"{_REGIONS}/status", "regions"),
        ("POST", "/v2/systemsharedmemory/region/(.+)/register", "register"),
        ("POST", f"{_REGIONS}/unregister", "unregister"),
        ("GET", f"{_CUDA_REGIONS}/status", "cuda_regions"),
        ("POST", f"{_CUDA_REGIONS}/unregister", "unregister_cuda"),
        ("POST", "/v2/cudasharedmemory/region/(.+)/register", "register_cuda"),
        ("POST", "(?:/v1)?/embeddings", "embeddings"),
        ("POST", "(?:/v1)?/rerank", "rerank"),
        ("GET", "/metrics", "metrics"),
    )
]
CHANGES = frozenset(
    ("load", "unload", "register", "unregister", "register_cuda", "unregister_cuda")
)
JSON = b"application/json"


class Reply(NamedTuple):
    status: int
    body: list[bytes]
    content_type: bytes = JSON
    json_length: int | None = None


class _Index(Struct):
    ready: bool = False


class _Load(Struct):
    parameters: dict[str, str | bool | float] | None = None


class _Handle(Struct):
    b64: bytes


class _RegisterCuda(Struct):
    raw_handle: _Handle
    device_id: Count
    byte_size: Count


class _Register(Struct):
    key: str
    byte_size: Count
    offset: Count = 0


@lru_cache(maxsize=64)
def route(method: str, path: str) -> tuple[str, tuple[str, ...]]:
    """The operation, and the names in the path."""
    for own, pattern, operation in _ROUTES:
        if found := pattern.fullmatch(path):
            if own != ("GET" if method == "HEAD" else method):
                raise Refusal(405, f"this route takes {own}")
            return operation, found.groups("")
    raise Refusal(404, f"there is no route {path!r}")


async def answer(service: Service, operation: str, names: tuple[Any, ...], body: bytes) -> Reply:
    text = await checked(body or b"{}")
    match operation:
        case "index":
            names = (parse(text, _Index).ready,)
        case "load":
            names = (*names, parse(text, _Load).parameters or {})
        case "register_cuda":
            own = parse(text, _RegisterCuda)
            names = (*names, own.raw_handle.b64, own.device_id, own.byte_size)
        case "register":
            region = parse(text, _Register)
            names = (*names, region.key, region.offset, region.byte_size)
    result = await service.ask(operation, *names)
    if operation == "metrics":
        return Reply(200, [result], b"text/plain; version=0.0.4; charset=utf-8")
    if isinstance(result, bool):  # The protocol has a probe say no with a 4xx.
        key = "live" if operation == "live" else "ready"
        return Reply(200 if result else 400, [msgspec.json.encode({key: result})])
    return Reply(200, [b"" if result is None else msgspec.json.encode(result)])


def refuse(refusal: Refusal) -> Reply:
    return Reply(refusal.status, [msgspec.json.encode({"error": refusal.message})])

"""Naming the cause when TensorRT refuses an engine. Its log has only a failed assertion."""

import re
import struct

from asynctrt.backends.tensorrt.library import Library, Serialized

# Since TensorRT 10, after 16 bytes: the engine's size, and the builder's four-part version.
# This is not documented, so it is consulted only to explain a failure.
_HEADER = struct.Struct("<8xI4xQ4B")
_RTX_MAGIC = b"vtrt"


def diagnose(library: Library, serialized: Serialized, log: str) -> str:
    log = log.lower()
    if "plugin" in log:
        return "it needs a plugin that is missing; pass the plugin's library in plugins="
    if "host code" in log or "hostcode" in log:
        return "it carries code of its own; if you trust it, pass allow_engine_code=True"
    if re.search(r"\b(cu|nv)?dla", log):
        return "it has layers for a DLA, which this device lacks or has no room in; rebuild it"
    if len(serialized) < _HEADER.size:
        return f"it is truncated, to {len(serialized)} bytes"
    layout, size, *version = _HEADER.unpack_from(serialized)
    rebuild = "rebuild it from ONNX, or install the version that built it"
    if 0 < layout < 16 and size < 1 << 40:
        if len(serialized) < size:
            return (
                f"it is truncated: it has {len(serialized):,} of its {size:,} bytes; copy it again"
            )
        builder = f"{'TensorRT-RTX' if serialized[:4] == _RTX_MAGIC else 'TensorRT'} version"
        dotted = ".".join(map(str, version))
        if not f"{library.trt.__version__}.".startswith(".".join(map(str, version[:3])) + "."):
            return f"it was built by {builder} {dotted}; {rebuild}"
    if "version" in log:
        return f"it was built by another version of TensorRT; {rebuild}"
    if "compute" in log or "incompatible device" in log:
        return "it was built for another kind of GPU; rebuild it from ONNX on this one"
    return (
        "it is damaged, or was built by another flavour or version of TensorRT or for another GPU"
    )

"""Saying which operator TensorRT could not take, and what to do about it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from asynctrt.errors import DeviceError, RefusedError, pip_install
from asynctrt.graph import onnx_file
from asynctrt.graph.source import Source
from asynctrt.planning.profiles import Profiles
from asynctrt.runtime.failures import clear_frames

_ANY = "export the model without it, or pass plugins= if a plugin provides it"
_QUANTISED = (
    "use the model from before it was quantised, with precision='fp16'; or quantise it "
    "symmetrically, to int8 in the QDQ format; or open it with device='cpu'"
)
_REMEDIES = {
    r"(De)?[Qq]uantizeLinear|DynamicQuantize.*|QLinear.*|Q[A-Z][a-z]+|.*Integer.*": _QUANTISED,
    r"TreeEnsemble.*|Linear(Classifier|Regressor)|SVM.*|Normalizer|Scaler|ArrayFeatureExtractor": (
        "TensorRT has none of ONNX's classical machine learning, so open it with device='cpu'"
    ),
    r"NonZero|NonMaxSuppression": (
        "TensorRT-RTX builds no output whose size depends on the data; export the model without "
        f"that step, or {pip_install('tensorrt')}"
    ),
}
_INSTEAD = {
    **dict.fromkeys(("int16", "uint16"), "int32"),
    **dict.fromkeys(("uint32", "uint64", "string"), "int64"),
    **dict.fromkeys(("complex64", "complex128"), "pairs of float32"),
}
# TensorRT-RTX logs this whenever it builds with no GPU. It is never the cause.
_STRAY = re.compile(r"\n  TensorRT: [^\n]*Cuda Runtime \(.*(driver|[Dd]evice|catchCudaError)[^\n]*")
_UNCOMPILED = re.compile(r"In ixn_([a-z]+)\w* `([^`]*)`: +In shapeChangeHelper")
_READER = re.compile(r"In function import(\w+)")
_MOST_NODES = 8


def explain_parse(source: Source, errors: Sequence[Any], log: str) -> tuple[str, tuple[str, ...]]:
    """Also the nodes to blame. Some errors name only the function that reads their operator."""
    names = [onnx_file.origin(own.node_name()) for own in errors if own.node() >= 0]
    if not names:
        operators = _READER.findall(log)
        names = [n.output[0] for n in source.outline.graph.node if n.op_type in operators]
    return _parse_problem(source, errors, log), tuple(names)


def _parse_problem(source: Source, errors: Sequence[Any], log: str) -> str:
    if any("convertDtype" in str(error.desc()) for error in errors):
        for name, kind in _declared_types(source.outline):
            if kind in _INSTEAD:
                return (
                    f"tensor {name!r} has the type {kind}, which TensorRT lacks; export the "
                    f"model with {_INSTEAD[kind]} in its place, or open it with device='cpu'"
                )
    nodes = [error for error in errors if error.node() >= 0]
    if not nodes:
        return "\n  parser: ".join([_STRAY.sub("", log), *(str(error.desc()) for error in errors)])
    lines = [
        f"node {error.node()}{f' {error.node_name()!r}' if error.node_name() else ''}, "
        f"operator {error.node_operator()}: {error.desc()}"
        for error in nodes[:_MOST_NODES]
    ]
    if len(nodes) > _MOST_NODES:
        lines.append(f"and {len(nodes) - _MOST_NODES} more")
    remedy = _remedy(nodes[0].node_operator()) or _ANY
    return "\n  ".join([f"TensorRT cannot read an operator of {source}; {remedy}", *lines])


def explain_build(source: Source, message: str) -> tuple[str, tuple[str, ...]]:
    """Also the nodes to blame. The builder names one only in passing, if at all."""
    problem, _, log = _STRAY.sub("", message).partition("\n")
    nodes = list(source.outline.graph.node)
    words = set(map(onnx_file.origin, re.findall(r"[^\s,:;()\[\]{}'\"]+", log)))
    named = [node for node in nodes if node.name in words]
    suspects = [node for node in named or nodes if _remedy(node.op_type)]
    if "memory" not in log.lower() and (node := next(iter(suspects or named), None)):
        remedy = _remedy(node.op_type) or "check shapes=, or export the model without it"
        which = f"node {node.name or node.output[0]!r}, operator {node.op_type}"
        problem += f", {'at' if named else 'most likely because of'} {which}; {remedy}"
    return f"{problem}\n{log}".rstrip(), tuple(node.name for node in named)


@contextmanager
def explaining_first_run(profiles: Profiles) -> Iterator[None]:
    """TensorRT-RTX builds some graphs whose kernels it then cannot compile for free shapes."""
    try:
        yield
    except DeviceError as error:
        if not (found := _UNCOMPILED.search(str(error))):
            raise
        clear_frames(error)
        fixed = {s.name: (s.opt_shape,) * 2 for s in profiles.data if s.min_shape != s.max_shape}
        remedy = f"fix them, as in shapes={fixed}, to which rows are then padded; or " * bool(fixed)
        name = onnx_file.origin(found[2].rpartition("$$")[2])
        raise RefusedError(
            f"TensorRT-RTX cannot compile node {name!r} ({found[1]}) for "
            f"these shapes; {remedy}{pip_install('tensorrt')}\n  {error}",
            (name,),
        ) from None


def _declared_types(model: Any) -> Iterator[tuple[str, str]]:
    """The name and the type of each input, output and cast."""
    graph, types = model.graph, onnx_file.require("onnx", "reading ONNX").TensorProto.DataType
    names = {number: name.lower() for name, number in types.items()}
    for value in (*onnx_file.sent_inputs(model), *graph.output):
        yield value.name, names.get(value.type.tensor_type.elem_type, "")
    for node in graph.node:
        for attribute in node.attribute if node.op_type == "Cast" else ():
            if attribute.name == "to":
                yield node.output[0], names.get(attribute.i, "")


def _remedy(operator: str) -> str | None:
    return next((text for key, text in _REMEDIES.items() if re.fullmatch(key, operator)), None)

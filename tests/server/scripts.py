"""Python models and ensembles, written in a few lines."""

import queue
import textwrap
from contextlib import contextmanager

import numpy as np

from tests.server.servers import put

HEAD = """\
import asyncio, json, os, threading, time
import numpy as np
import triton_python_backend_utils as pb

def get(request, name="x"):
    return pb.get_input_tensor_by_name(request, name).as_numpy()

def give(**arrays):
    return pb.InferenceResponse([pb.Tensor(name, np.asarray(own)) for name, own in arrays.items()])

def say(*values):
    return give(y=np.array([json.dumps(values)], object))

class TritonPythonModel:
"""
DECOUPLED = "model_transaction_policy { decoupled: true }"


def tensors(kind, *specs):
    """Each is like "x FP32 -1,4 optional: true"."""
    parts = (spec.split(maxsplit=3) for spec in specs)
    return "".join(
        f'{kind} {{ name: "{name}" data_type: TYPE_{datatype} dims: [{dims}] {"".join(more)} }}\n'
        for name, datatype, dims, *more in parts
    )


def ports(x="FP32 -1", y="FP32 -1"):
    return tensors("input", f"x {x}") + tensors("output", f"y {y}")


def python(root, name, body, config):
    code = HEAD + textwrap.indent(textwrap.dedent(body), "    ")
    return put(root, name, code.encode(), config, file_name="model.py")


def each(root, name, expression, config):
    body = f"def execute(self, requests): return [{expression} for r in requests]"
    return python(root, name, body, config)


def ensemble(root, name, config, *steps):
    """Each step is like "model x=a,w=b y=c"."""
    written = []
    for model, *maps in map(str.split, steps):
        pairs = (
            f'{kind}_map {{ key: "{key}" value: "{value}" }}'
            for kind, own in zip(("input", "output"), maps, strict=True)
            for key, value in (pair.split("=") for pair in own.split(","))
        )
        written.append(f'step {{ model_name: "{model}" model_version: -1 {" ".join(pairs)} }}')
    (root / name).mkdir(parents=True, exist_ok=True)
    text = f'platform: "ensemble" {config} ensemble_scheduling {{ {" ".join(written)} }}'
    (root / name / "config.pbtxt").write_text(text)


def floats(*values):
    return np.array(values, np.float32)


@contextmanager
def stream(server):
    """A client, and a function that waits for its next result and error."""
    replies = queue.SimpleQueue()
    with server.closing_client("grpc") as client:
        client.start_stream(lambda result, error: replies.put((result, error)))
        yield client, lambda: replies.get(timeout=30)
        client.stop_stream(cancel_requests=True)

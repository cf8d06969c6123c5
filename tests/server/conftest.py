import importlib.util
import sys
import uuid
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests import models
from tests.sequences.models import COUNTER

if sys.platform != "linux" or not importlib.util.find_spec("tritonclient"):
    collect_ignore_glob = ["*"]

NEEDS_THE_COMMAND = pytest.mark.skipif(sys.version_info < (3, 11), reason="it needs Python 3.11")
ONNX_TYPES = {
    "BOOL": "bool",
    "FP16": "float16",
    "BF16": "bfloat16",
    "FP32": "float",
    "FP64": "double",
    **{f"{n}{bits}": f"{n.lower()}{bits}" for n in ("INT", "UINT") for bits in (8, 16, 32, 64)},
}
WIDTH = 20_000  # A row of this many floats goes through shared memory.
STATEFUL = """
max_batch_size: 8
sequence_batching {
  max_sequence_idle_microseconds: %d
  oldest { max_candidate_sequences: %d }
  state [{ input_name: "h" output_name: "after" data_type: TYPE_FP32 dims: [4] }]
}
"""


def scaled(factor):
    return models.rowwise("y = Mul(x, factor)", factor=np.float32(factor))


def with_metadata(serialized, **metadata):
    onnx.helper.set_model_props(proto := onnx.load_from_string(serialized), metadata)
    return proto.SerializeToString()


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """With two fronts, for the tests that change nothing lasting."""
    from tests.server.servers import Server, put

    root = (folder := tmp_path_factory.mktemp("server")) / "models"
    put(root, "double", with_metadata(models.D, names="{0: 'cat', 1: \"d'og\"}", task="classify"))
    put(root, "wide", models.double(f"n, {WIDTH}"))
    put(root, "three", models.THREE)
    put(root, "counter", COUNTER, STATEFUL % (600 * 10**6, 2))
    put(root, "brief", COUNTER, STATEFUL % (300_000, 2))
    put(root, "single", models.D, "max_batch_size: 1 instance_group { count: 1 }")
    config = 'max_batch_size: 4 output { name: "y" dims: 4 label_filename: "labels.txt" }'
    (put(root, "labelled", scaled(1), config) / "labels.txt").write_bytes(
        "a\r\nb:c\r\né\r\n".encode()
    )
    signature = ", ".join(f"{own}[n, 4] {{0}}{name}" for name, own in ONNX_TYPES.items())
    body = " ".join(f"y{name} = Identity(x{name})" for name in ONNX_TYPES)
    put(
        root, "types", models.model(f"({signature.format('x')}) => ({signature.format('y')})", body)
    )
    with Server(
        folder, "--model-repository", root, "--shared-memory", "--loading", workers=2
    ) as own:
        yield own


@pytest.fixture
def root(tmp_path):
    return tmp_path / "models"


@pytest.fixture
def memory():
    path = Path("/dev/shm", f"asynctrt-test-{uuid.uuid4()}")
    path.write_bytes(bytes(8) + models.rows(1).tobytes() + bytes(40))
    yield path
    path.unlink(missing_ok=True)


@pytest.fixture(params=["http", "grpc"])
def protocol(request):
    return request.param


@pytest.fixture
def client(server, protocol):
    return server.client(protocol)

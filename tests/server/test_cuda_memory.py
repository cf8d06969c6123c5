"""Clients' CUDA shared memory."""

import base64
import ctypes

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from asynctrt.cuda.device import get_device
from asynctrt.cuda.driver import call
from tests.server.conftest import scaled
from tests.server.scripts import each, ensemble, ports
from tests.server.servers import Server, module_of, put, same

ROWS = f"max_batch_size: 4 {ports('FP32 4', 'FP32 4')}"
SIZE = 256


def run(client, model, at, to, room=32):
    x, y = (
        module_of(client).InferInput("x", [2, 4], "FP32"),
        module_of(client).InferRequestedOutput("y"),
    )
    x.set_shared_memory("gpu", 32, at)
    y.set_shared_memory("gpu", room, to)
    client.infer(model, [x], outputs=[y])


def test_a_bad_handle_or_an_unknown_region_is_refused(client):
    with pytest.raises(InferenceServerException, match="has 64 bytes, not 3"):
        client.register_cuda_shared_memory("gpu", base64.b64encode(b"abc"), 0, 8)
    with pytest.raises(InferenceServerException, match="no shared memory region is registered"):
        run(client, "double", 0, 0)


@pytest.mark.gpu
@pytest.mark.timeout(300)
def test_tensors_are_read_and_written_on_the_gpu(tmp_path, root):
    put(root, "double", scaled(2))
    each(root, "script", "give(y=2 * get(r))", ROWS)
    ensemble(root, "whole", ROWS, "double x=x y=y")
    with get_device(0):
        address = int(call("cuMemAlloc", SIZE))
        own = call("cuIpcGetMemHandle", address)
    handle = base64.b64encode(ctypes.string_at(own.getPtr(), 64))

    def check(client, model, at, to):
        x, y = np.random.default_rng(at).random((2, 2, 4), np.float32)
        with get_device(0):
            call("cuMemcpyHtoD", address + at, x.ctypes.data, x.nbytes)
            call("cuMemsetD8", address + to, 0, x.nbytes)
            call("cuStreamSynchronize", 0)
            run(client, model, at, to)
            call("cuMemcpyDtoH", y.ctypes.data, address + to, y.nbytes)
        same(y, 2 * x)

    with Server(tmp_path, "--model-repository", root, "--shared-memory", target="cuda") as server:
        for client in map(server.client, ("http", "grpc")):
            client.unregister_cuda_shared_memory()
            with pytest.raises(InferenceServerException, match="the handle's memory has"):
                client.register_cuda_shared_memory("gpu", handle, 0, 1 << 40)
            client.register_cuda_shared_memory("gpu", handle, 0, SIZE)
            for model in "double", "script", "whole":
                check(client, model, 0, 64)
                check(client, model, 3, 129)
            with pytest.raises(InferenceServerException, match="lie outside"):
                run(client, "double", SIZE - 8, 0)
            with pytest.raises(InferenceServerException, match="has 32 bytes, but"):
                run(client, "double", 0, 64, 16)
        with server.restarting():
            server.children("models")[0].kill()
        check(server.client(), "double", 32, 96)
    with get_device(0):
        call("cuMemFree", address)

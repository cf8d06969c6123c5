"""System shared memory."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.models import D, rows
from tests.sequences.models import COUNTER, state_after, step
from tests.server.conftest import STATEFUL, WIDTH
from tests.server.servers import (
    Server,
    as_json,
    infer,
    inputs_for,
    module_of,
    put,
    reply_on,
    same,
    until,
    written,
)


@pytest.fixture(autouse=True)
def unregistered(server):
    yield
    server.client().unregister_system_shared_memory()


def through(client, model="double", source=(16, 0), target=(16, 16), width=4):
    x = module_of(client).InferInput("x", [1, width], "FP32")
    x.set_shared_memory("r", *source)
    (y := module_of(client).InferRequestedOutput("y")).set_shared_memory("r", *target)
    return client.infer(model, [x], outputs=[y])


def test_inputs_and_outputs_on_every_connection(server, client, protocol, memory):
    client.register_system_shared_memory("r", f"/{memory.name}", 48, offset=8)
    with memory.open("r+b", buffering=0) as file:
        memory.unlink()  # Clients may, once it is registered.
        for number in range(10):
            os.pwrite(file.fileno(), rows(number).tobytes(), 8)
            through(server.client(protocol))
            expected = bytes(8) + rows(number).tobytes() + (2 * rows(number) + 1).tobytes()
            assert os.pread(file.fileno(), 99, 0) == expected + bytes(24)


def test_a_large_tensor(client, memory):
    memory.write_bytes((x := rows(3, 1, WIDTH)).tobytes() * 2)
    client.register_system_shared_memory("r", memory.name, 2 * x.nbytes)
    through(client, "wide", (x.nbytes, 0), (x.nbytes, x.nbytes), WIDTH)
    same(np.fromfile(memory, "f")[None, WIDTH:], 2 * x + 1)


def test_an_output_in_memory_does_not_displace_the_next(client, memory):
    client.register_system_shared_memory("r", memory.name, 64)
    outputs = [module_of(client).InferRequestedOutput(name) for name in ("negative", "doubled")]
    outputs[0].set_shared_memory("r", 16)
    same(infer(client, "three", rows(2), "doubled", outputs=outputs), 2 * rows(2))
    assert memory.read_bytes()[:16] == (-rows(2)).tobytes()


def test_status_and_unregistering(server, client, memory):
    client.unregister_cuda_shared_memory()
    client.register_system_shared_memory("r", memory.name, 48, offset=8)
    assert "'r'" in repr(client.get_system_shared_memory_status("r")).replace('"', "'")
    expected = {"name": "r", "key": memory.name, "offset": 8, "byte_size": 48}
    assert server.call("/v2/systemsharedmemory/status") == (200, [expected])
    with pytest.raises(InferenceServerException, match="registered already"):
        client.register_system_shared_memory("r", memory.name, 8)
    client.unregister_system_shared_memory("r")
    with pytest.raises(InferenceServerException, match="no shared memory region"):
        through(client)
    held = [own.path for front in server.fronts() for own in front.open_files()]
    assert str(memory) not in held


@pytest.mark.parametrize(
    ("source", "target", "cause"),
    [
        ((16, 33), (16, 0), "16 bytes at offset 33 lie outside"),
        ((16, 0), (16, 2**62), "lie outside"),
        ((12, 0), (16, 16), "needs 16 bytes, but it has 12"),
        ((16, 0), (15, 16), "has 16 bytes, but its shared_memory_byte_size is 15"),
        ((16, -8), (16, 16), "shared_memory_offset"),
    ],
)
def test_bounds_are_checked_at_each_use(client, memory, source, target, cause):
    client.register_system_shared_memory("r", memory.name, 48, offset=8)
    before = memory.read_bytes()
    with pytest.raises(InferenceServerException, match=cause):
        through(client, source=source, target=target)
    assert memory.read_bytes() == before


@pytest.mark.parametrize("change", ["shrinks", "is registered anew"])
def test_a_region_that_changes_under_a_request_is_not_written(server, memory, change):
    (client := server.client()).register_system_shared_memory("r", memory.name, 64)
    parameters = {"shared_memory_region": "r", "shared_memory_byte_size": 16}
    request = as_json(rows(0), outputs=[{"name": "y", "parameters": parameters}])
    with server.holding():
        (connection := server.connect()).sendall(written("double", request))
        until(lambda: server.accepted("double"))
        if change == "shrinks":
            os.truncate(memory, 4)
        else:
            client.unregister_system_shared_memory("r")
            client.register_system_shared_memory("r", memory.name, 64)
        before = memory.read_bytes()
    assert (reply_on(connection)[0], memory.read_bytes()) == (400, before)


def test_a_key_names_only_shared_memory_that_is_large_enough(client, memory, tmp_path):
    (secret := tmp_path / "secret").write_bytes(bytes(64))
    (link := memory.with_suffix(".link")).symlink_to(secret)
    try:
        for key in (f"../..{secret}", str(secret), link.name, "..", "", "absent", "a\0b"):
            with pytest.raises(InferenceServerException, match="shared memory key"):
                client.register_system_shared_memory("r", key, 8)
    finally:
        link.unlink()
    with pytest.raises(InferenceServerException, match="lie outside"):
        client.register_system_shared_memory("r", memory.name, 64, offset=1)


def test_a_step_whose_output_cannot_be_written_ends_its_sequence(client, memory):
    client.register_system_shared_memory("r", memory.name, 64)
    (y := module_of(client).InferRequestedOutput("y")).set_shared_memory("r", 8)
    infer(client, "counter", rows(0), sequence_id=3, sequence_start=True)
    with pytest.raises(InferenceServerException, match="its sequence has ended"):
        infer(client, "counter", rows(0), sequence_id=3, outputs=[y])
    with pytest.raises(InferenceServerException, match="is not open"):
        infer(client, "counter", rows(0), sequence_id=3)


def test_over_http_such_an_output_has_no_parameters(server, memory):
    (client := server.client()).register_system_shared_memory("r", memory.name, 64)
    assert through(client).get_output("y") == {"name": "y", "datatype": "FP32", "shape": [1, 4]}


def test_a_step_that_finds_the_memory_full_has_not_happened(tmp_path, root):
    """The server has a /dev/shm of its own, of one page."""
    script = f'mount -t tmpfs -o size={os.sysconf("SC_PAGE_SIZE")} none /dev/shm && exec "$@"'
    inside = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    if subprocess.run(["env", *inside, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a mount namespace")
    put(root, "counter", COUNTER, STATEFUL % (600 * 10**6, 2))
    put(root, "double", D)
    with Server(tmp_path, "--model-repository", root, "--shared-memory", inside=inside) as server:
        folder, client = Path(f"/proc/{server.process.pid}/root/dev/shm"), server.client()
        (filler := folder / "filler").write_bytes(b"1")
        (memory := folder / "memory").touch()
        os.truncate(memory, 16)
        client.register_system_shared_memory("r", "memory", 16)
        (y := module_of(client).InferRequestedOutput("y")).set_shared_memory("r", 16)
        infer(client, "counter", step(1), sequence_id=3, sequence_start=True)
        for model, options in (("double", {}), ("counter", {"sequence_id": 3})):
            with pytest.raises(InferenceServerException, match=r"507.*region 'r': No space left"):
                infer(client, model, step(2), outputs=[y], **options)
        filler.unlink()
        client.infer("counter", inputs_for(client, x=step(2)), outputs=[y], sequence_id=3)
        assert memory.read_bytes() == (2 * state_after([1, 2])).tobytes()

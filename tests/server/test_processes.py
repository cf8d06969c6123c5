"""The server as a whole: its start, its fronts, its GPU and its end."""

import os
import queue
import select
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from tritonclient.utils import InferenceServerException

from tests import models
from tests.models import D, rows
from tests.sequences.models import COUNTER, state_after, step
from tests.server.conftest import STATEFUL, WIDTH
from tests.server.servers import (
    Server,
    as_json,
    has_ended,
    infer,
    inputs_for,
    put,
    reply_on,
    same,
    until,
    written,
)
from tests.server.test_shared_memory import through
from tests.simulation.install import simulate


@pytest.fixture
def path(tmp_path):
    (own := tmp_path / "m.onnx").write_bytes(D)
    return own


def is_refused(port, host="127.0.0.1"):
    with socket.socket() as own:
        return own.connect_ex((host, port)) != 0


def test_a_front_that_is_killed_is_replaced_and_the_others_lose_nothing(tmp_path, path):
    def still_open():
        closed = select.select(connections, [], [], 0)[0]
        return [own for own in connections if own not in closed]

    def cancelled():
        return server.metric("inference_request_failure_total", "m", "CANCELED")

    (memory := Path("/dev/shm", f"asynctrt-test-{uuid.uuid4()}")).write_bytes(rows(1, 2).tobytes())
    with Server(tmp_path, path, "--shared-memory", workers=2) as server, memory.open("rb") as file:
        try:
            server.client().register_system_shared_memory("r", memory.name, 32)
        finally:
            memory.unlink()
        with server.holding():
            connections = [server.connect() for _ in range(24)]
            for connection in connections:
                connection.sendall(written("m", as_json(rows(0))))
            until(lambda: server.accepted("m") == 24)
            # The kernel may have given one front all of them.
            other, victim = sorted(server.fronts(), key=lambda front: front.num_fds())
            victim.kill()
            until(lambda: has_ended(victim))
            until(lambda: 0 < 24 - len(still_open()) == cancelled())
            kept = still_open()
        assert [reply_on(own)[1]["outputs"][0]["data"] for own in kept] == [[1, 3, 5, 7]] * len(
            kept
        )
        for protocol in ["http"] * 12 + ["grpc"] * 12:
            through(server.client(protocol), "m")
        assert file.read()[16:] == (2 * rows(1) + 1).tobytes()
        assert len(now := server.fronts()) == 2
        assert (other in now, victim in now) == (True, False)


def test_sigterm_finishes_what_was_accepted_and_leaves_nothing(tmp_path, path):
    with Server(tmp_path, path, "--grace", 600, workers=2) as server:
        children, client, results = (
            psutil.Process(server.process.pid).children(),
            server.client("grpc"),
            queue.Queue(),
        )
        mapped = [own.path for child in children for own in child.memory_maps()]
        assert not any(own.startswith("/dev/shm") for own in mapped)
        with server.holding():
            (connection := server.connect()).sendall(written("m", as_json(rows(0))))
            client.start_stream(lambda result, error: results.put(error or result))
            client.async_stream_infer("m", inputs_for(client, x=rows(1)))
            client.async_infer(
                "m",
                inputs_for(client, x=rows(1)),
                lambda result, error: results.put(error or result),
            )
            until(lambda: server.accepted("m") == 3)
            server.process.terminate()
            until(lambda: all(map(is_refused, server.ports.values())), 30)
        assert reply_on(connection)[1]["outputs"][0]["data"] == [1, 3, 5, 7]
        found = [results.get(timeout=60) for _ in range(3)]
        [error] = [own for own in found if isinstance(own, Exception)]
        assert "the server is stopping" in str(error)
        found.remove(error)
        for result in found:
            same(result.as_numpy("y"), 2 * rows(1) + 1)
        assert server.process.wait(60) == 0
        assert all(map(has_ended, children))


def test_a_front_that_is_told_to_stop_is_replaced_on_both_ports(tmp_path, path, protocol):
    with Server(tmp_path, path) as server:
        [front] = server.fronts()
        front.terminate()
        until(lambda: has_ended(front) and not is_refused(server.ports[protocol]))
        same(infer(server.client(protocol), "m", rows(1)), 2 * rows(1) + 1)
        assert server.log.count("WARNING") == 1


def test_every_process_ends_with_a_server_that_is_killed(tmp_path, path):
    with Server(tmp_path, path) as server, server.holding():
        children = psutil.Process(server.process.pid).children()
        (connection := server.connect()).sendall(written("m", as_json(rows(0))))
        until(lambda: server.accepted("m"))
        server.process.kill()
        assert reply_on(connection)[0] == 503
        until(lambda: all(map(has_ended, children)))


def test_loading_and_shared_memory_are_off_until_asked_for(tmp_path, path, protocol):
    with Server(tmp_path, path, *(["--loading"] * (protocol == "grpc"))) as server:
        client, extensions = server.client(protocol), server.call("/v2")[1]["extensions"]
        assert "system_shared_memory" not in extensions
        assert ("model_repository" in extensions) == (protocol == "grpc")
        with pytest.raises(InferenceServerException, match="--shared-memory"):
            client.register_system_shared_memory("r", "key", 8)
        if protocol == "grpc":
            client.load_model("m")
        else:
            for change in (client.load_model, client.unload_model):
                with pytest.raises(InferenceServerException, match="--loading"):
                    change("m")
        same(infer(client, "m", rows(1)), 2 * rows(1) + 1)


def test_it_listens_only_on_loopback_and_does_not_share_a_port(server, tmp_path, path):
    for port in server.ports.values():
        assert (is_refused(port), is_refused(port, "127.0.0.2")) == (False, True)
    second = Server(tmp_path, path, "--grpc-port", server.ports["grpc"])
    assert second.process.wait(60) == 1
    assert "Address already in use" in second.log


def test_with_no_model_that_loads_it_ends(tmp_path):
    server = Server(tmp_path, tmp_path / "absent.onnx")
    assert server.process.wait(60) == 1
    assert "absent.onnx: No such file" in server.log
    assert "error: no model could be loaded" in server.log


@pytest.mark.parametrize("target", ["simulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_on_a_gpu_with_plans_state_and_a_new_version_under_load(tmp_path, target, request):
    if target == "simulated":
        request.getfixturevalue("simulated_rtx")
    root, width = tmp_path / "models", WIDTH if target == "gpu" else 9000
    wide = models.double(f"n, {width}")
    put(root, "wide", models.engine(wide, 8), 'platform: "tensorrt_plan"', file_name="model.plan")
    put(root, "counter", COUNTER, STATEFUL % (600 * 10**6, 4))

    def call(number):
        client, turn = server.client(("http", "grpc")[number % 2]), 0
        while turn < 5 or not loading.done():
            x = rows(number * 100 + turn % 100, 1 + turn % 11, width)
            same(infer(client, "wide", x), 2 * x + 1)
            turn += 1
        for turn in range(3):
            flags = {
                "sequence_id": number + 1,
                "sequence_start": turn == 0,
                "sequence_end": turn == 2,
            }
            found = infer(client, "counter", step(number + turn), **flags)
            same(found, 2 * state_after(range(number, number + turn + 1)))

    with Server(
        tmp_path, "--model-repository", root, "--loading", target=target, workers=2
    ) as server:
        assert server.call("/v2/models/wide/config")[1]["instance_group"][0]["kind"] == "KIND_GPU"
        os.rename(
            put(tmp_path, "staged", models.engine(wide, 4), file_name="model.plan") / "1",
            root / "wide/2",
        )
        with ThreadPoolExecutor(9) as threads:
            loading = threads.submit(server.call, "/v2/repository/models/wide/load", "")
            list(threads.map(call, range(8)))
        assert loading.result()[0] == 200
        assert server.call("/v2/models/wide")[1]["versions"] == ["2"]
        assert "pageable" not in server.log


@pytest.fixture
def simulated_rtx():
    with simulate("tensorrt_rtx"):
        yield


def test_what_outlasts_the_grace_is_refused(tmp_path, path):
    with Server(tmp_path, path, "--grace", 0.1) as server, server.holding():
        (connection := server.connect()).sendall(written("m", as_json(rows(0))))
        until(lambda: server.accepted("m"))
        server.process.terminate()
        assert reply_on(connection) == (503, {"error": "the server stopped before it answered"})
        (tmp_path / "hold").unlink()
        assert server.process.wait(60) == 0

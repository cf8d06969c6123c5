"""The server outlives its models' process."""

import os
import queue
import signal

import numpy as np
import psutil
import pytest
from tritonclient.utils import InferenceServerException

from asynctrt.server.processes.children import next_pause
from tests import models
from tests.models import D, rows
from tests.sequences.models import COUNTER, state_after
from tests.server.conftest import STATEFUL, WIDTH, scaled, with_metadata
from tests.server.launch import CRASHES, FAULTS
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
from tests.server.test_repository import index, loaded
from tests.server.test_sequences import take
from tests.server.test_shared_memory import through

UNAVAILABLE = "StatusCode.UNAVAILABLE"


def kill(server, number=signal.SIGKILL):
    [process] = server.children("models")
    process.send_signal(number)
    until(lambda: has_ended(process))


def restart(server):
    with server.restarting():
        kill(server)


def restarts(server):
    metrics = server.call("/metrics")[1].decode()
    return float(metrics.partition('restarts_total{process="models"} ')[2].split()[0])


def test_the_least_integer_over_minus_one_costs_only_that_request(tmp_path, root):
    put(root, "m", models.model("(int64[n] x) => (int64[n] y)", "y = Div(x, by)", by=np.int64(-1)))
    with Server(tmp_path, "--model-repository", root) as server:
        client = server.client()
        with pytest.raises(InferenceServerException, match="the least one by -1") as caught:
            infer(client, "m", np.int64([[-(2**63)]]))
        same(infer(client, "m", np.int64([[6]])), np.int64([[-6]]))
        assert (caught.value.status(), server.starts()) == ("400", 1)


def test_requests_in_flight_are_refused_and_the_same_connections_are_served_again(tmp_path, root):
    put(root, "m", models.double(f"n, {WIDTH}"))
    x = rows(1, 1, WIDTH)
    with Server(tmp_path, "--model-repository", root, workers=2) as server:
        fronts, connection, idle = server.fronts(), server.connect(), server.client("grpc")
        idle.start_stream(lambda result, error: later.put(error or result))
        for count, number in enumerate(
            (signal.SIGSEGV, signal.SIGFPE, signal.SIGABRT, signal.SIGKILL), 1
        ):
            client, once, streamed, later = server.client("grpc"), *(queue.Queue() for _ in "abc")
            client.start_stream(lambda result, error, own=streamed: own.put(error))
            with server.restarting(), server.holding():
                connection.sendall(written("m", as_json(x)))
                inputs = inputs_for(client, x=x)
                client.async_infer("m", inputs, lambda result, error, own=once: own.put(error))
                client.async_stream_infer("m", inputs)
                until(lambda: server.accepted("m") == 3)
                kill(server, number)
                assert reply_on(connection)[0] == 503
                assert once.get(timeout=60).status() == UNAVAILABLE
                assert "is starting again" in str(streamed.get(timeout=60))
                assert streamed.get(timeout=60).status() == UNAVAILABLE
            same(infer(client, "m", x), 2 * x + 1)
            idle.async_stream_infer("m", inputs)
            same(later.get(timeout=60).as_numpy("y"), 2 * x + 1)
            assert restarts(server) == count
        assert server.fronts() == fronts


def test_meanwhile_it_is_live_and_not_ready_even_on_a_new_front(tmp_path, root):
    put(root, "m", D)
    with Server(tmp_path, "--model-repository", root) as server:
        with server.restarting(), server.steered("slow"):
            kill(server)
            [front] = server.fronts()
            front.kill()
            until(lambda: has_ended(front))
            assert server.call("/v2/models/m/infer", as_json(rows(0)))[0] == 503
            for client in map(server.client, ("http", "grpc")):
                assert client.is_server_live()
                assert (client.is_server_ready(), client.is_model_ready("m")) == (False, False)
            assert restarts(server) == 1
        assert client.is_server_ready()
        same(infer(client, "m", rows(1)), 2 * rows(1) + 1)


def test_the_same_models_and_regions_come_back_and_sequences_do_not(tmp_path, root, memory):
    for name in ("kept", "unloaded"):
        put(root, name, scaled(1))
    put(root, "counter", COUNTER, STATEFUL % (600 * 10**6, 2))
    with Server(tmp_path, "--model-repository", root, "--loading", "--shared-memory") as server:
        client = server.client()
        put(root, "added", D)
        client.load_model("added")
        client.unload_model("unloaded")
        put(root, "staged", D)
        put(root, "kept", scaled(2), version=2)
        client.register_system_shared_memory("r", memory.name, 48, offset=8)
        take(client, 1, 7, start=True)
        with memory.open("rb") as file:
            memory.unlink()
            restart(server)
            through(client, "added")
            assert file.read()[24:40] == (2 * rows(1) + 1).tobytes()
        assert [own["name"] for own in client.get_system_shared_memory_status()] == ["r"]
        assert (loaded(server), client.is_server_ready()) == (["added", "counter", "kept"], True)
        assert index(server)["unloaded", None]["reason"] == "unloaded"
        same(infer(client, "kept", rows(1)), rows(1))
        with pytest.raises(InferenceServerException, match=r"is not open.*restarts"):
            take(client, 2, 7)
        same(take(client, 2, 7, start=True), 2 * state_after([2]))
        client.load_model("kept")
        same(infer(client, "kept", rows(1)), 2 * rows(1))


@pytest.mark.parametrize(("target", "mark"), [("cpu", CRASHES), ("simulated", FAULTS)])
def test_a_model_that_ends_the_process_at_each_load_is_set_aside(tmp_path, root, target, mark):
    for name, model in (("a", D), ("b", with_metadata(D, note=mark)), ("c", D)):
        put(root, name, model)
    with Server(tmp_path, "--model-repository", root, "--loading", target=target) as server:
        client = server.client()
        assert (loaded(server), client.is_server_ready()) == (["a", "c"], False)
        with pytest.raises(InferenceServerException, match="has ended the models' process 2 times"):
            client.load_model("b")
        same(infer(client, "a", rows(1)), 2 * rows(1) + 1)
        put(root, "b", D)
        client.load_model("b")
        assert (client.is_server_ready(), restarts(server)) == (True, 2)


@pytest.mark.parametrize("flags", [("--poll", 0.05), ("--loading", "--lazy")], ids=["poll", "lazy"])
def test_a_new_version_that_crashes_leaves_the_old_in_service(tmp_path, root, flags):
    put(root, "m", scaled(1))
    with Server(tmp_path, "--model-repository", root, *flags) as server:
        same(infer(client := server.client(), "m", rows(1)), rows(1))
        with server.restarting():
            put(root, "m", with_metadata(scaled(2), note=CRASHES), version=2)
            if "--loading" in flags:
                assert server.call("/v2/repository/models/m/load", "")[0] == 503
        same(infer(client, "m", rows(1)), rows(1))
        assert (client.is_server_ready(), restarts(server)) == (True, 2)


def test_a_gpu_fault_starts_a_new_process_until_the_gpu_is_back(tmp_path, root):
    put(root, "m", D)
    with Server(tmp_path, "--model-repository", root, target="simulated") as server:
        client = server.client()
        with server.restarting(), server.steered("no-gpu"):
            (tmp_path / "fault").touch()
            assert server.call("/v2/models/m/infer", as_json(rows(0)))[0] == 503
            assert (client.is_server_live(), client.is_server_ready()) == (True, False)
            until(lambda: restarts(server) >= 2)
        assert "model 'm' is broken" in server.log
        same(infer(client, "m", rows(1)), 2 * rows(1) + 1)


def test_a_launch_that_is_stuck_starts_a_new_process(tmp_path, root):
    put(root, "m", D)
    (tmp_path / "impatient").touch()
    with Server(tmp_path, "--model-repository", root, target="simulated") as server:
        (tmp_path / "impatient").unlink()
        with server.restarting(), server.holding():
            assert server.call("/v2/models/m/infer", as_json(rows(0)))[0] == 503
        assert "model 'm' is stuck" in server.log
        same(infer(server.client(), "m", rows(1)), 2 * rows(1) + 1)


@pytest.mark.parametrize("target", ["simulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_new_process_pins_the_fronts_memory_again(tmp_path, root, target):
    put(root, "m", models.double(f"n, {WIDTH}"))
    with Server(tmp_path, "--model-repository", root, "--device", "cuda", target=target) as server:
        same(infer(client := server.client(), "m", x := rows(1, 2, WIDTH)), 2 * x + 1)
        restart(server)
        same(infer(client, "m", x := rows(2, 2, WIDTH)), 2 * x + 1)
        assert "pageable" not in server.log


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "Ctrl-C"])
def test_a_signal_to_every_process_during_a_restart_ends_them_all(tmp_path, root, number):
    put(root, "m", D)
    with Server(tmp_path, "--model-repository", root) as server:
        with server.steered("slow"):
            kill(server)
            until(lambda: server.children("models"))
            children, fronts = psutil.Process(server.process.pid).children(), server.fronts()
            os.killpg(server.process.pid, number)
            until(lambda: all(map(has_ended, fronts)))
            if number == signal.SIGINT:  # A second one does not wait for the models' process.
                os.killpg(server.process.pid, number)
                server.process.wait(20)
        assert server.process.wait(60) == 0
        assert all(map(has_ended, children))


def test_ctrl_c_lets_the_models_finish_what_was_accepted(tmp_path, root):
    put(root, "m", D)
    with Server(tmp_path, "--model-repository", root) as server:
        with server.holding():
            (connection := server.connect()).sendall(written("m", as_json(rows(0))))
            until(lambda: server.accepted("m"))
            os.killpg(server.process.pid, signal.SIGINT)
        assert (reply_on(connection)[0], server.process.wait(60)) == (200, 0)


def test_the_pause_doubles_up_to_a_limit_and_a_long_life_resets_it():
    pauses = [0]
    for life in (*[1] * 9, 60):
        pauses.append(next_pause("models", pauses[-1], life))
    assert pauses[1:] == [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 10, 10, 0.1]

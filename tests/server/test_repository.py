"""Loading, unloading, versions, and the memory budget."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests import models
from tests.models import rows
from tests.server.conftest import scaled
from tests.server.servers import Server, as_json, infer, put, reply_on, same, until, written


def index(server):
    return {
        (own["name"], own.get("version")): own for own in server.call("/v2/repository/index", "")[1]
    }


def loaded(server):
    return sorted(name for (name, _), own in index(server).items() if own["state"] == "READY")


def heavy(factor):
    """About 1 MiB."""
    table = np.full((1 << 16, 4), factor, np.float32)
    return models.rowwise(
        "w = ReduceMax(table, zero) y = Mul(x, w)", table=table, zero=np.int64([0])
    )


def test_a_repository_as_triton_lays_it_out(tmp_path, root):
    for version in (1, 2, 10):
        put(root, "latest", scaled(version), version=version)
        put(root, "all", scaled(version), "version_policy { all {} }", version)
        put(root, "two", scaled(version), "version_policy { latest { num_versions: 2 } }", version)
        put(root, "some", scaled(version), "version_policy { specific { versions: [1] } }", version)
    put(root, "latest", b"", version="011")
    put(root, "named", scaled(4), 'default_model_filename: "net.onnx"', file_name="net.onnx")
    (inner := root / "external/1/model.onnx").mkdir(parents=True)
    models.save_with_external_weights(inner, 5).rename(inner / "model.onnx")
    flat = 'input { name: "x" data_type: TYPE_FP32 dims: [2, 2] reshape { shape: [4] } }'
    flat += 'output { name: "y" data_type: TYPE_FP32 dims: [1, 4] reshape { shape: [4] } }'
    put(
        root,
        "reshaped",
        models.double("n, w"),
        f"max_batch_size: 2 {flat} response_cache {{ enable: true }}",
    )
    put(root, "ranged", models.double("n, length"))
    put(root, "damaged", b"\x08not a model")
    put(root, "ragged", models.D, 'input { name: "x" dims: [4] allow_ragged_batch: true }')
    put(root, os.fsdecode(b"caf\xe9 \x1b[31m"), models.D)
    (root / "empty").mkdir()
    (root / "README").write_text("")

    with Server(
        tmp_path, "--model-repository", root, "--axes", "length:1:9", "--loading"
    ) as server:
        client, found = server.client(), index(server)
        versions = {
            name: [v for n, v in found if n == name] for name in ("latest", "all", "two", "some")
        }
        assert list(versions.values()) == [["10"], ["1", "2", "10"], ["2", "10"], ["1"]]
        for name, factor in (("latest", 10), ("all", 10), ("named", 4), ("external", 5)):
            same(infer(client, name, rows(1)), factor * rows(1))
        same(infer(client, "all", rows(1), model_version="2"), 2 * rows(1))
        same(infer(client, "ranged", rows(1, 1, 7)), 2 * rows(1, 1, 7) + 1)
        same(infer(client, "reshaped", rows(1, 2).reshape(2, 2, 2)), (2 * rows(1, 2) + 1)[:, None])
        with pytest.raises(InferenceServerException, match=r"the config says \[-1, 2, 2\]"):
            infer(client, "reshaped", rows(1))

        assert not client.is_server_ready()
        assert "input.allow_ragged_batch is not supported" in found["ragged", None]["reason"]
        assert "has no version" in found["empty", None]["reason"]
        assert found["damaged", None]["state"] == "UNAVAILABLE"
        with pytest.raises(InferenceServerException, match="allow_ragged_batch"):
            infer(client, "ragged", rows(1))
        client.load_model("reshaped")
        assert server.log.count("response_cache in config.pbtxt has no effect") == 1
        assert "\x1b" not in server.log
        assert b'model="all",version="2"' in server.call("/metrics")[1]


def test_loading_and_unloading(tmp_path, root, protocol):
    put(root, "m", scaled(2))
    put(tmp_path, "outside", scaled(9))
    with Server(tmp_path, "--model-repository", root, "--loading") as server:
        client = server.client(protocol)
        with server.holding():
            (connection := server.connect()).sendall(written("m", as_json(rows(0))))
            until(lambda: server.accepted("m"))
            client.unload_model("m")
            assert not client.is_model_ready("m")
        assert reply_on(connection)[1]["outputs"][0]["data"] == [0, 2, 4, 6]
        with pytest.raises(InferenceServerException, match="unloaded"):
            infer(client, "m", rows(0))

        put(root, "new", scaled(3))
        for name, factor in (("m", 2), ("new", 3)):
            client.load_model(name)
            same(infer(client, name, rows(1)), factor * rows(1))
        put(root, "m", b"\x08damaged", version=2)
        with pytest.raises(InferenceServerException, match="failed to load 'm'"):
            client.load_model("m")
        same(infer(client, "m", rows(1)), 2 * rows(1))

        for name in ("../outside", str(tmp_path / "outside"), "..", "."):
            with pytest.raises(InferenceServerException, match=r"does not have it|no route"):
                client.load_model(name)
        with pytest.raises(InferenceServerException, match="only from the repository"):
            client.load_model("m", config="{}", files={"file:3/model.onnx": scaled(9)})
        assert (
            server.call("/v2/repository/models/m/unload", "", {"Origin": "http://localhost"})[0]
            == 403
        )
        assert loaded(server) == ["m", "new"]


def test_a_new_version_is_found_and_no_request_is_lost(tmp_path, root):
    put(root, "m", scaled(1))
    put(root, "gone", scaled(1))
    stop = threading.Event()

    def call(protocol):
        client, factors = server.client(protocol), []
        while not stop.is_set():
            factors.append(int(infer(client, "m", np.ones((1, 4), "f"))[0, 0]))
        return factors

    with Server(tmp_path, "--model-repository", root, "--poll", 0.05) as server:
        with ThreadPoolExecutor() as threads:
            callers = [threads.submit(call, protocol) for protocol in ("http", "grpc")]
            try:
                for version in (2, 3):
                    put(root, "m", scaled(version), version=version)
                    until(lambda: ("m", str(version)) in index(server))  # noqa: B023
                    until(lambda: server.metric("inference_count_total", "m") > 5)
            finally:
                stop.set()
        for caller in callers:
            assert caller.result() == sorted(caller.result())
        assert max(caller.result()[-1] for caller in callers) == 3
        put(root, "added", scaled(1))
        shutil.rmtree(root / "gone")
        until(lambda: loaded(server) == ["added", "m"])


def test_models_load_on_demand_and_the_least_recently_used_makes_room(tmp_path, root):
    for factor, name in enumerate("abc", 1):
        put(root, name, heavy(factor))
    flags = "--memory-budget", "2.5MiB", "--idle-timeout", 600
    with Server(tmp_path, "--model-repository", root, *flags) as server:
        client = server.client()
        assert (loaded(server), client.is_model_ready("a"), client.is_model_ready("a", "2")) == (
            [],
            True,
            False,
        )
        for name, expected in zip("abacb", ("a", "ab", "ab", "ac", "bc"), strict=True):
            same(infer(client, name, rows(1)), (1 + "abc".index(name)) * rows(1))
            assert loaded(server) == list(expected)

        with server.holding():  # Both are in use, so the third must wait.
            connections = {name: server.connect() for name in "bca"}
            for name, connection in connections.items():
                connection.sendall(written(name, as_json(rows(0))))
                if name != "a":
                    until(lambda: server.accepted(name))  # noqa: B023
            until(lambda: index(server)["a", None]["state"] == "LOADING")
            assert loaded(server) == ["b", "c"]
        found = [reply_on(own)[1]["outputs"][0]["data"][1] for own in connections.values()]
        assert (found, len(loaded(server))) == ([2, 3, 1], 2)

        table = np.ones((1 << 18, 4), np.float32)
        put(root, "huge", models.rowwise("w = ReduceMax(table) y = Mul(x, w)", table=table))
        with pytest.raises(InferenceServerException, match="--memory-budget"):
            infer(client, "huge", rows(1))
        assert len(loaded(server)) == 2


def test_a_load_that_finds_no_room_is_refused_and_may_be_tried_again(tmp_path, root):
    put(root, "a", heavy(1))
    put(root, "b", heavy(2))
    flags = "--memory-budget", "1.5MiB", "--idle-timeout", 0.5
    with Server(tmp_path, "--model-repository", root, *flags) as server:
        assert server.call("/v2/models/a/infer", as_json(rows(0)))[0] == 200
        with server.holding():
            (connection := server.connect()).sendall(written("a", as_json(rows(0))))
            until(lambda: server.accepted("a"))
            status, reply = server.call("/v2/models/b/infer", as_json(rows(0)))
            assert (status, "leave no room" in reply["error"]) == (503, True)
        assert reply_on(connection)[0] == 200
        assert server.call("/v2/models/b/infer", as_json(rows(0)))[0] == 200


def test_on_demand_new_and_mended_files_are_found_and_a_bad_version_is_passed_over(tmp_path, root):
    put(root, "a", heavy(1))
    with Server(tmp_path, "--model-repository", root, "--memory-budget", "1.5MiB") as server:
        same(infer(client := server.client(), "a", rows(1)), rows(1))
        put(root, "a", b"\x08damaged", version=2)
        put(root, "b", heavy(2)[:1000])
        assert client.is_model_ready("b")
        with pytest.raises(InferenceServerException, match="unknown model: 'b'"):
            infer(client, "b", rows(1))
        assert not client.is_model_ready("b")
        put(root, "b", heavy(2))
        same(infer(client, "b", rows(1)), 2 * rows(1))
        assert loaded(server) == ["b"]
        same(infer(client, "a", rows(1)), rows(1))


def test_a_tensor_of_rows_alone_gains_an_axis_in_a_repository_only(tmp_path, root):
    model = models.model("(float[n] x) => (float[n] y)", "y = Neg(x)")
    put(root, "inside", model)
    (path := tmp_path / "file.onnx").write_bytes(model)
    with Server(tmp_path, path, "--model-repository", root) as server:
        [x] = server.call("/v2/models/inside/config")[1]["input"]
        assert (x["dims"], x["reshape"]) == ([1], {"shape": []})
        same(infer(server.client(), "inside", rows(1).T), -rows(1).T)
        assert server.call("/v2/models/file/config")[1]["input"][0]["dims"] == [-1]
        same(infer(server.client(), "file", rows(1)[0]), -rows(1)[0])


@pytest.mark.parametrize("remedy", ["mended", "unloaded", "removed"])
def test_it_is_not_ready_while_a_model_has_failed(tmp_path, root, remedy):
    put(root, "good", scaled(1))
    put(root, "bad", b"\x08damaged")
    flags = ["--lazy"] if remedy == "mended" else ["--loading"]
    with Server(tmp_path, "--model-repository", root, *flags) as server:
        clients = http, _ = server.client("http"), server.client("grpc")
        assert server.call("/v2/models/bad/infer", as_json(rows(0)))[0] == 404
        assert [(own.is_server_live(), own.is_server_ready()) for own in clients] == [
            (True, False)
        ] * 2
        same(infer(http, "good", rows(1)), rows(1))
        if remedy == "mended":
            put(root, "bad", scaled(2))
        elif remedy == "unloaded":
            http.unload_model("bad")
        else:
            shutil.rmtree(root / "bad")
        assert all(own.is_server_ready() for own in clients)


def test_readiness_may_pass_over_a_model_that_has_failed(tmp_path, root):
    put(root, "good", scaled(1))
    put(root, "bad", b"\x08damaged")
    with Server(tmp_path, "--model-repository", root, "--no-strict-readiness") as server:
        assert server.client().is_server_ready()
        assert "these models did not load: ['bad']" in server.log

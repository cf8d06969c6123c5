"""Inference and its extensions, through NVIDIA's clients."""

import ast
import asyncio
import importlib
import json
import queue
import re
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from asynctrt.server.calls import DTYPES
from tests.models import rows
from tests.server.conftest import ONNX_TYPES, WIDTH
from tests.server.servers import (
    OWN_CONNECTION,
    as_json,
    infer,
    inputs_for,
    module_of,
    reply_on,
    same,
    until,
    written,
)


def extremes(datatype):
    dtype = DTYPES[datatype]
    if dtype.kind in "iu":
        return np.array([[np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1]], dtype)
    return np.array([[0, 1, 1, 0] if datatype == "BOOL" else [-np.inf, 0.1, np.inf, 3]], dtype)


def plain(client, method, *arguments):
    options = {"as_json": True} if module_of(client).__name__.endswith("grpc") else {}
    return getattr(client, method)(*arguments, **options)


def test_health_and_metadata(client):
    assert (client.is_server_live(), client.is_server_ready()) == (True, True)
    versions = [client.is_model_ready("double", version) for version in ("", "1", "2")]
    assert (versions, client.is_model_ready("none")) == ([True, True, False], False)
    extensions = plain(client, "get_server_metadata")["extensions"]
    assert {"binary_tensor_data", "system_shared_memory", "model_repository"} < set(extensions)
    assert "cuda_shared_memory" in extensions
    found = plain(client, "get_model_metadata", "double")
    assert (found["versions"], found["platform"]) == (["1"], "onnxruntime_onnx")
    [x] = found["inputs"]
    assert (x["name"], x["datatype"], list(map(int, x["shape"]))) == ("x", "FP32", [-1, 4])


def test_the_config_is_completed_and_has_the_metadata_as_ultralytics_reads_it(client):
    config = plain(client, "get_model_config", "double")
    config = config.get("config", config)
    assert config["max_batch_size"] > 1
    assert "dynamic_batching" in config
    [x] = config["input"]
    assert (x["name"], x["data_type"], list(map(int, x["dims"]))) == ("x", "TYPE_FP32", [4])
    metadata = ast.literal_eval(config["parameters"]["metadata"]["string_value"])
    assert metadata == {"names": "{0: 'cat', 1: \"d'og\"}", "task": "classify"}


def test_the_config_over_http_has_numbers_and_defaults(server):
    [x] = server.call("/v2/models/double/versions/1/config")[1]["input"]
    assert (x["dims"], x["format"], x["optional"]) == ([4], "FORMAT_NONE", False)


def test_every_dtype_as_bytes(client):
    arrays = {f"x{name}": extremes(name) for name in ONNX_TYPES}
    result = client.infer("types", inputs_for(client, **arrays))
    for name in ONNX_TYPES:
        same(result.as_numpy(f"y{name}"), extremes(name))


def test_every_dtype_as_json(server):
    def tensor(prefix, name):
        array = extremes(name)
        data = (array if array.dtype.kind in "biu" else array.astype(float)).ravel().tolist()
        data = [{-np.inf: "-Infinity", np.inf: "Infinity"}.get(own, own) for own in data]
        return {"name": prefix + name, "datatype": name, "shape": [1, 4], "data": data}

    request = {"id": "a NaN", "inputs": [tensor("x", name) for name in ONNX_TYPES]}
    status, reply = server.call("/v2/models/types/infer", request)
    assert (status, reply["id"], reply["model_name"]) == (200, "a NaN", "types")
    assert reply["outputs"] == [tensor("y", name) for name in ONNX_TYPES]


def test_nan_passes_both_ways_as_json(server):
    client = server.client()
    [x] = inputs_for(client, x=(values := np.float32([[np.nan, np.inf, -np.inf, 1]])))
    x.set_data_from_numpy(values, binary_data=False)
    y = module_of(client).InferRequestedOutput("y", binary_data=False)
    same(client.infer("double", [x], outputs=[y]).as_numpy("y"), 2 * values + 1)
    [y] = server.call("/v2/models/double/infer", as_json(values))[1]["outputs"]
    assert y["data"] == ["NaN", "Infinity", "-Infinity", 3]


def test_typed_contents_over_grpc(server):
    request = service_pb2.ModelInferRequest(model_name="double", id="7")
    request.inputs.add(name="x", datatype="FP32", shape=[1, 4]).contents.fp32_contents[:] = range(4)
    with grpc.insecure_channel(server.url("grpc"), OWN_CONNECTION) as channel:
        response = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
    assert (response.id, response.model_version) == ("7", "1")
    assert np.frombuffer(response.raw_output_contents[0], "f").tolist() == [1, 3, 5, 7]


@pytest.mark.parametrize("count", [0, 1, 3, 200])
def test_any_number_of_rows(client, count):
    x = rows(1, count)
    same(infer(client, "double", x), 2 * x + 1)


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_a_compressed_request(client, protocol, algorithm):
    option = "request_compression_algorithm" if protocol == "http" else "compression_algorithm"
    same(infer(client, "double", rows(2), **{option: algorithm}), 2 * rows(2) + 1)


def test_a_body_of_bytes_alone(server):
    headers = {"Inference-Header-Content-Length": "0"}
    status, reply = server.call("/v2/models/double/infer", rows(1).tobytes(), headers)
    assert (status, reply[-16:]) == (200, (2 * rows(1) + 1).tobytes())
    status, reply = server.call("/v2/models/double/infer", bytes(15), headers)
    assert (status, reply) == (400, {"error": "15 bytes do not fill input 'x', of shape [1, 4]"})


def test_chosen_outputs_come_in_the_order_asked_each_in_its_own_form(server):
    outputs = [{"name": "twice", "parameters": {"binary_data": True}}, {"name": "negative"}]
    status, reply = server.call("/v2/models/three/infer", as_json(x := rows(0), outputs=outputs))
    assert (status, reply[-32:]) == (200, np.tile(x, 2).tobytes())
    twice, negative = json.loads(reply[:-32])["outputs"]
    assert (twice["parameters"], negative["data"]) == ({"binary_data_size": 32}, [0, -1, -2, -3])


def test_classes_with_labels(client):
    wanted = [module_of(client).InferRequestedOutput("y", class_count=3)]
    found = infer(client, "labelled", np.float32([[1, 5, 5, 9], [3, 2, 1, -1.5]]), outputs=wanted)
    assert [[own.decode() for own in row] for row in found] == [
        ["9.000000:3", "5.000000:1:b:c", "5.000000:2:é"],
        ["3.000000:0:a", "2.000000:1:b:c", "1.000000:2:é"],
    ]


def test_classes_of_a_large_output_and_as_json(server):
    x = np.arange(WIDTH, dtype="f")[None]
    outputs = [{"name": "y", "parameters": {"classification": 1}}]
    [y] = server.call("/v2/models/wide/infer", as_json(x, outputs=outputs))[1]["outputs"]
    assert (y["datatype"], y["shape"], y["data"]) == ("BYTES", [1, 1], ["39999.000000:19999"])


@pytest.mark.parametrize(
    ("model", "arrays", "options", "cause"),
    [
        ("none", {"x": rows(0)}, {}, "unknown model: 'none'"),
        ("double", {"x": rows(0)}, {"model_version": "2"}, r"versions are \['1'\]"),
        ("double", {"z": rows(0)}, {}, "there is no input 'z'"),
        ("double", {"x": rows(0).astype("d")}, {}, "is FP64, but the model takes FP32"),
        ("double", {"x": rows(0, 1, 5)}, {}, r"input 'x'.*\(1, 5\)"),
        ("double", {"x": np.array([b"a"], object)}, {}, "is BYTES, but the model takes FP32"),
        ("counter", {"x": rows(0)}, {}, "needs a sequence_id"),
        ("single", {"x": rows(0, 2)}, {}, "max_batch_size is 1"),
    ],
)
def test_a_bad_request_gets_its_cause_and_the_next_is_served(client, model, arrays, options, cause):
    with pytest.raises(InferenceServerException, match=cause) as caught:
        client.infer(model, inputs_for(client, **arrays), **options)
    assert caught.value.status() in (
        "400",
        "404",
        "StatusCode.NOT_FOUND",
        "StatusCode.INVALID_ARGUMENT",
    )
    same(infer(client, "double", rows(1)), 2 * rows(1) + 1)


def test_each_of_many_callers_gets_its_own_large_answer(server):
    def call(number):
        client = server.client(("http", "grpc")[number % 2])
        for turn in range(10):
            x = rows(number * 10 + turn, 1 + turn % 3, WIDTH)
            same(infer(client, "wide", x), 2 * x + 1)

    with ThreadPoolExecutor(12) as threads:
        list(threads.map(call, range(12)))


def test_asyncio_clients(server, protocol):
    async def run():
        module = importlib.import_module(f"tritonclient.{protocol}.aio")
        async with module.InferenceServerClient(server.url(protocol)) as client:
            assert await client.is_model_ready("double")
            calls = (client.infer("double", inputs_for(client, x=rows(n))) for n in range(50))
            return await asyncio.gather(*calls)

    for number, result in enumerate(asyncio.run(run())):
        same(result.as_numpy("y"), 2 * rows(number) + 1)


def test_a_batch_takes_requests_from_every_front_and_protocol(server):
    before = server.metric("inference_exec_count_total", "three")
    with server.holding():
        connections = [server.connect() for _ in range(20)]
        for number, connection in enumerate(connections):
            connection.sendall(written("three", as_json(rows(number))))
        client, results = server.client("grpc"), queue.Queue()
        client.async_infer(
            "three", inputs_for(client, x=rows(5)), lambda result, error: results.put(result)
        )
        until(lambda: server.accepted("three") == 21)
    for number, connection in enumerate(connections):
        assert reply_on(connection)[1]["outputs"][0]["data"] == (-rows(number)).ravel().tolist()
    same(results.get().as_numpy("negative"), -rows(5))
    assert server.metric("inference_exec_count_total", "three") - before <= 5


def test_a_stream_answers_in_order_and_outlives_a_bad_request(server):
    client, results = server.client("grpc"), queue.Queue()
    client.start_stream(lambda result, error: results.put(error or result))
    for number in range(40):
        x = rows(number, 1, 5 if number == 7 else 4)
        client.async_stream_infer("double", inputs_for(client, x=x), request_id=str(number))
    for number in range(40):
        if number == 7:
            assert "input 'x'" in str(results.get(timeout=60))
        else:
            same((result := results.get(timeout=60)).as_numpy("y"), 2 * rows(number) + 1)
            assert result.get_response().id == str(number)
    client.stop_stream()


def test_a_lower_number_goes_first(server):
    client, results = server.client("grpc"), queue.Queue()
    client.start_stream(lambda result, error: results.put(result.get_response().id))
    with server.holding():
        for count, priority in enumerate([9, 9, 0, 3, 1, 2], 1):
            inputs = inputs_for(client, x=rows(0))
            client.async_stream_infer("single", inputs, request_id=str(priority), priority=priority)
            until(lambda: server.accepted("single") == count)  # noqa: B023
    order = [results.get(timeout=60) for _ in range(6)]
    assert [own for own in order if own != "9"] == ["1", "2", "3", "0"]
    client.stop_stream()


def test_a_timeout_is_in_microseconds(server, client):
    with server.holding(), pytest.raises(InferenceServerException) as caught:
        infer(client, "double", rows(0), timeout=20_000)
    assert caught.value.status() in ("504", "StatusCode.DEADLINE_EXCEEDED")
    same(infer(client, "double", rows(0), timeout=60 * 10**6), 2 * rows(0) + 1)


def test_statistics(client):
    def counts():
        [own] = plain(client, "get_inference_statistics", "labelled")["model_stats"]
        success = own["inference_stats"]["success"]
        return np.int64(
            [own.get("inference_count", 0), success.get("count", 0), success.get("ns", 0)]
        )

    before = counts()
    infer(client, "labelled", rows(0, 3))
    grown = counts() - before
    assert (*grown[:2], grown[2] > 0) == (3, 1, True)
    assert len(plain(client, "get_inference_statistics")["model_stats"]) == 8


def test_a_client_that_leaves_cancels_its_request(server, protocol):
    def cancelled():
        return server.metric("inference_request_failure_total", "double", "CANCELED")

    before = cancelled()
    with server.holding():
        if protocol == "http":
            (connection := server.connect()).sendall(written("double", as_json(rows(0))))
            leave = connection.close
        else:
            client = server.client("grpc")
            leave = client.async_infer(
                "double", inputs_for(client, x=rows(0)), lambda **_: 0
            ).cancel
        until(lambda: server.accepted("double") == 1)
        leave()
        until(lambda: cancelled() == before + 1)
    until(lambda: not server.accepted("double"))


def test_pipelined_requests_are_answered_in_order_and_their_client_may_leave(server):
    sent = b"".join(written("double", as_json(rows(0), id=str(n))) for n in range(3))
    (connection := server.connect()).sendall(sent)
    received = b""
    while received.count(b"[1.0,3.0,5.0,7.0]") < 3:
        received += connection.recv(4096)
    assert re.findall(rb'"id":"(.)"', received) == [b"0", b"1", b"2"]
    before = server.metric("inference_request_failure_total", "double", "CANCELED")
    with server.holding():
        connection.sendall(sent)
        until(lambda: server.accepted("double"))
        connection.close()
        until(
            lambda: server.metric("inference_request_failure_total", "double", "CANCELED") > before
        )
    until(lambda: not server.accepted("double"))


def test_an_offer_of_http_2_is_passed_over(server):
    offer = {
        "Connection": "Upgrade, HTTP2-Settings",
        "Upgrade": "h2c",
        "HTTP2-Settings": "AAMAAABk",
    }
    reply = server.call("/v2/models/double/infer", as_json(rows(0)), offer)[1]
    assert reply["outputs"][0]["data"] == [1, 3, 5, 7]


def test_grpcs_own_health_check(server):
    with grpc.insecure_channel(server.url("grpc"), OWN_CONNECTION) as channel:
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"


def test_a_long_reply_of_json_and_bytes(server):
    outputs = [{"name": "negative"}, {"name": "doubled", "parameters": {"binary_data": True}}]
    request = as_json(x := rows(0, 40_000), outputs=outputs)
    status, reply = server.call("/v2/models/three/infer", request)
    assert (status, reply[-x.nbytes :]) == (200, (2 * x).tobytes())
    assert json.loads(reply[: -x.nbytes])["outputs"][0]["data"] == (-x).ravel().tolist()

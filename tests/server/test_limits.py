"""Clients that ask too much, or stall."""

import gzip
import json
import threading

import grpc
import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from asynctrt.server.limits import MOST_REQUESTS, Allowance, Claim, Limits
from asynctrt.server.refusals import Refusal
from tests.models import D, rows
from tests.server.servers import (
    OWN_CONNECTION,
    Server,
    as_json,
    infer,
    inputs_for,
    reply_on,
    same,
    until,
    written,
)

INFER = "/v2/models/m/infer"
HEAD = b"POST /v2/models/m/infer HTTP/1.1\r\nhost: localhost\r\n"


def start(folder, *flags):
    (path := folder / "m.onnx").write_bytes(D)
    return Server(folder, path, *flags)


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    flags = "--max-body", "100kB", "--idle-timeout", 1, "--max-queue", 1, "--max-batch", 1
    with start(tmp_path_factory.mktemp("strict"), *flags, "--streams", 1) as server:
        yield server


@pytest.mark.parametrize(
    ("sent", "status", "cause"),
    [
        (HEAD + b"content-length: 100001\r\n\r\n", 413, "limit of 100,000 bytes"),
        (HEAD + b"transfer-encoding: chunked\r\n\r\n30000\r\n" + bytes(100_001), 413, "--max-body"),
        (HEAD + b"a: " + b"b" * 70_000, 431, "headers are over"),
        (HEAD + b"a: " + b"b" * 70_000 + b"\r\n\r\n", 431, "headers are over"),
        (HEAD + b"content-length: 9\r\n\r\n{", 408, "body did not arrive in 1 s"),
        (HEAD, 408, "headers did not arrive in 1 s"),
        (HEAD + b"inference-header-content-length: -1\r\n\r\n", 400, "number of bytes"),
        (HEAD + b"inference-header-content-length: 5\r\n\r\n", 400, "the body has 0 bytes"),
        (HEAD + b"content-encoding: br\r\n\r\n", 415, "gzip or deflate"),
        (HEAD.replace(b"POST", b"GET") + b"\r\n", 405, "takes POST"),
        (b"GET /v1/models HTTP/1.1\r\n\r\n", 404, "no route"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_past_a_limit_gets_its_cause(strict, sent, status, cause):
    (connection := strict.connect()).sendall(sent)
    found, reply = reply_on(connection)
    assert (found, cause in reply["error"]) == (status, True), reply


def test_a_small_body_that_stands_for_a_large_one(strict):
    packed = gzip.compress(bytes(50_000_000))
    status, reply = strict.call(INFER, packed, {"Content-Encoding": "gzip"})
    assert (status, "inflated body" in reply["error"]) == (413, True)
    request = as_json(rows(0))
    request["inputs"][0]["shape"] = [10**12, 4]
    assert strict.call(INFER, request)[0] == 413
    nested = json.dumps(as_json(rows(0)))[:-1] + ', "a": ' + "[" * 40_000 + "]" * 40_000 + "}"
    assert strict.call(INFER, nested) == (
        400,
        {"error": "the request's JSON is nested more than 32 deep"},
    )


def test_a_large_request_is_refused_and_its_client_goes_on(strict, protocol):
    client = strict.client(protocol)
    with pytest.raises(InferenceServerException, match=r"100,?000") as caught:
        infer(client, "m", np.ones((300_000, 4), "f"))
    assert caught.value.status() in ("413", "StatusCode.RESOURCE_EXHAUSTED")
    same(infer(client, "m", rows(1)), 2 * rows(1) + 1)


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/v2/models/m/infer", {"connection": "close"}, 413),
        ("/nowhere", {"connection": "close"}, 404),
        ("/v2/models/m/infer", {"bad header": "1"}, 400),
    ],
)
def test_a_client_that_is_still_sending_gets_its_last_reply(strict, path, headers, status):
    assert strict.call(path, bytes(20 << 20), headers)[0] == status


def test_a_refused_client_that_never_stops_sending_is_cut_off(strict):
    connection = strict.connect()
    with pytest.raises(ConnectionError):
        until(lambda: connection.sendall(b"\x16 nonsense"))


def test_a_message_that_does_not_parse(strict):
    with grpc.insecure_channel(strict.url("grpc"), OWN_CONNECTION) as channel:
        for method in ("ModelInfer", "ModelConfig"):
            with pytest.raises(grpc.RpcError, match="is not this method's request"):
                channel.unary_unary(f"/inference.GRPCInferenceService/{method}")(b"\xff\xff")


def test_a_silent_connection_is_closed_but_not_one_that_waits_for_its_answer(strict):
    with strict.holding():
        (waiting := strict.connect()).sendall(written("m", as_json(rows(0))))
        until(lambda: strict.accepted("m"))
        for _ in range(2):
            assert strict.connect().recv(1) == b""
    assert reply_on(waiting)[0] == 200
    assert waiting.recv(1) == b""


def test_overload(strict, protocol):
    with strict.holding():
        connections = [strict.connect() for _ in range(2)]
        for count, connection in enumerate(connections, 1):
            connection.sendall(written("m", as_json(rows(0))))
            until(lambda: strict.accepted("m") == count)  # noqa: B023
        client = strict.client(protocol)
        with pytest.raises(InferenceServerException, match="max_queue") as caught:
            client.infer("m", inputs_for(client, x=rows(0)))
        assert caught.value.status() in ("429", "StatusCode.RESOURCE_EXHAUSTED")
    assert [reply_on(connection)[0] for connection in connections] == [200, 200]


def test_connections_past_the_limit(tmp_path):
    with start(tmp_path, "--max-connections", 2) as server:
        connections = [server.connect() for _ in range(3)]
        for connection in connections:
            connection.sendall(b"GET /v2/health/live HTTP/1.1\r\n\r\n")
        replies = [reply_on(connection) for connection in connections]
        assert [status for status, _ in replies] == [200, 200, 503]
        assert "--max-connections" in replies[2][1]["error"]


def test_the_requests_under_way_are_bounded_in_number_and_bytes():
    allowance = Allowance(Limits())
    room = allowance.bytes
    with Claim(allowance) as first, Claim(allowance) as second:
        first.grow_to(room)
        with pytest.raises(Refusal, match="fill the server's memory"):
            second.grow_to(1)
    for _ in range(MOST_REQUESTS):
        Claim(allowance).__enter__()
    with pytest.raises(Refusal, match="under way already"):
        Claim(allowance).__enter__()
    assert allowance.bytes == room


def test_a_grpc_call_whose_message_never_comes(strict):
    ended = threading.Event()
    with grpc.insecure_channel(strict.url("grpc"), OWN_CONNECTION) as channel:
        method = channel.stream_unary("/inference.GRPCInferenceService/ModelInfer")
        with pytest.raises(grpc.RpcError, match="did not arrive in 1 s"):
            method(iter(ended.wait, True))
        ended.set()


def test_the_corners_of_http(strict):
    body = json.dumps(as_json(rows(0))).encode()
    (connection := strict.connect()).sendall(
        HEAD + b"expect: 100-continue\r\ntransfer-encoding: chunked\r\n\r\n"
    )
    assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.sendall(b"%x\r\n%s\r\n0\r\nhost: other.example\r\n\r\n" % (len(body), body))
    assert reply_on(connection)[0] == 200
    connection.sendall(b"HEAD /v2/health/live?a=b HTTP/1.1\r\nconnection: close\r\n\r\nGET / ")
    with connection.makefile("rb") as file:
        assert file.read().endswith(b"content-length: 13\r\nconnection: close\r\n\r\n")
    for sent, status in (b"GET /v2 HTTP/1.0\r\n\r\n", 200), (b"\x16\x03\x01 hello", 400):
        (connection := strict.connect()).sendall(sent)
        assert (reply_on(connection)[0], connection.recv(1)) == (status, b"")

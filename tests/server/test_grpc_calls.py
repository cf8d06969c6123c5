"""gRPC's own rules, which the server of HTTP/2 leaves to us."""

import asyncio
import gzip
import itertools
import json
import random
import socket
import threading
import time
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

from asynctrt.server.limits import Allowance, Limits
from asynctrt.server.protocol.grpc_calls import GrpcCall
from asynctrt.server.protocol.grpc_methods import Methods
from asynctrt.server.protocol.http_calls import Served
from asynctrt.server.refusals import Refusal
from asynctrt.server.regions import Regions
from tests import models
from tests.server.conftest import NEEDS_THE_COMMAND, WIDTH
from tests.server.servers import OWN_CONNECTION, Server, infer, put, same, until

SERVICE = "/inference.GRPCInferenceService"
GRPC = {b"content-type": b"application/grpc"}


def framed(message, is_compressed=False):
    data = gzip.compress(message) if is_compressed else message
    return bytes([is_compressed]) + len(data).to_bytes(4, "big") + data


def receiving(chunks):
    events = iter([*({"body": own, "more_body": True} for own in chunks), {}])

    async def receive():
        return {"type": "http.request", **next(events)}

    return receive


async def all_of(chunks):
    scope = {"headers": [(b"grpc-encoding", b"gzip")]}
    call, found = GrpcCall(scope, receiving(chunks), None, Limits(1000)), []
    while (message := await call.read()) is not None:
        found.append(message)
    return found


@given(st.lists(st.tuples(st.binary(max_size=30), st.booleans())), st.lists(st.integers(0, 200)))
def test_messages_may_be_cut_anywhere(messages, cuts):
    data = b"".join(itertools.starmap(framed, messages))
    chunks = [data[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), None])]
    assert asyncio.run(all_of(chunks)) == [own for own, _ in messages]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (framed(b"abc")[:3], "ends within a message"),
        (framed(b"abc")[:-1], "ends within a message"),
        (framed(bytes(1001))[:5], "limit of 1,000 bytes"),
        (framed(bytes(1001), True), "limit of 1,000 bytes"),
        (b"\1" + framed(b"abc")[1:], "is not gzip"),
    ],
    ids=range(5),
)
def test_a_bad_frame_gets_its_cause(data, cause):
    with pytest.raises(Refusal, match=cause):
        asyncio.run(all_of([data]))


@pytest.mark.parametrize(
    ("text", "seconds"), [(b"1M", 58.197), (b"100m", 0.094), (b"5000u", 0.004)]
)
def test_a_call_ends_a_little_before_its_client_would_reset_it(text, seconds):
    call = GrpcCall({"headers": [(b"grpc-timeout", text)]}, None, None, Limits())
    assert call.time_allowed() == pytest.approx(seconds)


@NEEDS_THE_COMMAND
@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({**GRPC, b"grpc-timeout": b"1m"}, b"4"),
        ({**GRPC, b"grpc-timeout": b"soon"}, b"3"),
        ({**GRPC, b"a": bytes(70_000)}, b"8"),
        ({b"content-type": b"text/plain"}, b"12"),
        ({b"content-type": b"application/grpc-web"}, b"12"),
    ],
)
def test_the_server_keeps_a_deadline_itself_and_takes_only_grpc(headers, code):
    class Silent:
        async def ask(self, operation):
            await asyncio.Future()

    async def send(event):
        sent.append(event)

    app, sent = Methods(Served(Silent(), Regions(), Limits(), Allowance(Limits()))), []
    scope = {"method": "POST", "path": f"{SERVICE}/ServerLive", "headers": headers.items()}
    asyncio.run(app(scope, receiving([framed(b"")]), send))
    status = dict(sent[0]["headers"])
    assert status[b"grpc-status"] == code
    assert (status[b"grpc-message"] == b"Deadline%20Exceeded") == (code == b"4")


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    root = (folder := tmp_path_factory.mktemp("grpc")) / "models"
    put(root, "m", models.D)
    put(root, "wide", models.double(f"n, {WIDTH}"))
    flags = "--idle-timeout", 1, "--log-format", "json", "--access-log"
    with Server(folder, "--model-repository", root, *flags) as server:
        yield server


def request(model, x):
    message = service_pb2.ModelInferRequest(model_name=model, raw_input_contents=[x.tobytes()])
    message.inputs.add(name="x", datatype="FP32", shape=x.shape)
    return message.SerializeToString()


@contextmanager
def streaming(server, messages):
    """The client does not end its side."""
    ended = threading.Event()
    with grpc.insecure_channel(server.url("grpc"), OWN_CONNECTION) as channel:
        method = channel.stream_stream(f"{SERVICE}/ModelStreamInfer")
        try:
            yield method(itertools.chain(messages, iter(ended.wait, True)))
        finally:
            ended.set()


def outlast_the_idle_time(server):
    for _ in range(2):
        assert server.connect().recv(1) == b""


def test_an_error_can_be_tried_again_and_keeps_its_text(strict):
    pause = {"initialBackoff": "0.01s", "maxBackoff": "0.01s", "backoffMultiplier": 1}
    policy = {"maxAttempts": 3, "retryableStatusCodes": ["NOT_FOUND"], **pause}
    config = json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": policy}]})
    options = [*OWN_CONNECTION, ("grpc.service_config", config)]
    with grpc.insecure_channel(strict.url("grpc"), options) as channel:
        with pytest.raises(grpc.RpcError) as caught:
            channel.unary_unary(f"{SERVICE}/ModelInfer")(request("é 100%41", models.rows(0)))
        assert "'é 100%41' is not found" in caught.value.details()
        assert strict.log.count("100%41") == 3
        with pytest.raises(grpc.RpcError, match="there is no method") as caught:
            channel.unary_unary(f"{SERVICE}/TraceSetting")(b"")
        assert caught.value.code() == grpc.StatusCode.UNIMPLEMENTED


@pytest.mark.parametrize("count", [3, 1500])
def test_a_client_that_leaves_a_stream_cancels_its_requests(strict, count):
    """With 1,024 of them, the stream is no longer read."""

    def cancelled():
        return strict.metric("inference_request_failure_total", "m", "CANCELED")

    before, read = cancelled(), min(count, 1024)
    with strict.holding(), streaming(strict, [request("m", models.rows(0))] * count) as answers:
        until(lambda: strict.accepted("m") == read)
        answers.cancel()
        until(lambda: cancelled() == before + read)
    until(lambda: not strict.accepted("m"))


def test_a_stream_and_a_call_may_wait_for_longer_than_the_idle_time(strict):
    def slowly():
        yield request("m", models.rows(0))
        outlast_the_idle_time(strict)
        yield request("m", models.rows(1))

    with streaming(strict, slowly()) as answers:
        for seed, data in zip(range(2), answers, strict=False):
            [y] = service_pb2.ModelStreamInferResponse.FromString(
                data
            ).infer_response.raw_output_contents
            assert y == (2 * models.rows(seed) + 1).tobytes()
    with grpc.insecure_channel(strict.url("grpc"), OWN_CONNECTION) as channel:
        with strict.holding():
            call = channel.unary_unary(f"{SERVICE}/ModelInfer").future(request("m", models.rows(0)))
            outlast_the_idle_time(strict)
        assert call.result()


def test_a_stream_whose_answers_are_not_read_is_ended(strict):
    def until_it_ends():
        try:
            yield from itertools.repeat(request("wide", np.ones((8, WIDTH), "f")))
        finally:
            has_ended.set()

    has_ended = threading.Event()
    with grpc.insecure_channel(strict.url("grpc"), OWN_CONNECTION) as channel:
        answers = channel.stream_stream(f"{SERVICE}/ModelStreamInfer")(until_it_ends())
        assert has_ended.wait(60)
        with pytest.raises(grpc.RpcError):
            all(answers)
    until(lambda: not strict.accepted("wide"))


def test_clients_that_leave_at_any_moment_put_nothing_in_the_log(strict):
    chance, message = random.Random(0), request("m", models.rows(0))
    for _ in range(300):
        with streaming(strict, [message] * chance.randrange(8)) as answers:
            time.sleep(chance.random() * 0.004)
            answers.cancel()
    until(lambda: not strict.accepted("m"))
    assert {json.loads(line)["level"] for line in strict.log.splitlines()} == {"INFO"}


def test_what_is_not_http_2_is_closed_and_not_logged(strict):
    for sent in b"", b"GET / HTTP/1.1\r\n\r\n", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\xff" * 99:
        with socket.create_connection(("127.0.0.1", strict.ports["grpc"]), 60) as connection:
            connection.sendall(sent)
            while connection.recv(1000):
                pass
    same(infer(strict.client("grpc"), "m", models.rows(1)), 2 * models.rows(1) + 1)
    assert {json.loads(line)["level"] for line in strict.log.splitlines()} == {"INFO"}

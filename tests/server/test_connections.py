"""However a client's bytes are cut, it gets the same replies, and its claims are given back."""

import asyncio
import json
from unittest.mock import Mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from asynctrt.server.arena import Arena
from asynctrt.server.calls import Answer, Tensor
from asynctrt.server.limits import MOST_REQUESTS, Allowance, Limits
from asynctrt.server.protocol.connections import Connection
from asynctrt.server.protocol.http_calls import Served
from asynctrt.server.regions import Regions
from tests.server.servers import as_json, written

LIMITS, PAGES = Limits(body=100_000), 16


def binary(*sizes, more=b""):
    """A request, and the end of its echo."""
    inputs = [
        {"name": str(n), "datatype": "UINT8", "shape": [n], "parameters": {"binary_data_size": n}}
        for n in sizes
    ]
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    data = np.random.default_rng(sizes).bytes(sum(sizes))
    head = b"POST /v2/models/m/infer HTTP/1.1\r\ninference-header-content-length: %d\r\n" % len(
        text
    )
    head += b"content-length: %d\r\n\r\n" % (len(text) + len(data) + len(more))
    return head + text + data + more, data


CHUNKED = b"POST /v2/repository/index HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n"
REQUESTS = [
    (written("m", as_json([1])), b"[1.0]}]}", 200),
    (written("m", as_json([1] * 30_000)), b"", 413),
    (written("m", {}), b"", 400),
    (b"GET /v2/health/live HTTP/1.1\r\n\r\n", b"", 200),
    (b"POST /nowhere HTTP/1.1\r\ncontent-length: 3\r\n\r\nGET", b"", 404),
    (CHUNKED + b"1\r\n{\r\n1\r\n}\r\n0\r\n\r\n", b"", 200),
    (CHUNKED + b"20000\r\n" + bytes(1 << 17) + b"\r\n0\r\n\r\n", b"", 413),
    (*binary(40_000), 200),
    (*binary(3, 50_000, 33_000), 200),
    (binary(40_000, more=b"GET")[0], b"", 400),
]


class Echo:
    """It reads its inputs late, and from the arena, as the models' process does."""

    def __init__(self):
        self.memory = memoryview(bytearray(PAGES << 14))
        self.arena = Arena(self.memory)

    async def infer(self, call):
        spots = self.arena.put(call.inputs)
        try:
            await asyncio.sleep(0)
            for own in call.inputs:
                if type(own.data) is tuple:
                    own.data = bytes(self.memory[own.data[0] : sum(own.data)])
        finally:
            self.arena.release(spots)
        return Answer("1", call.inputs)

    async def ask(self, *_):
        return True


async def converse(data, sizes, leaves_at, room=None):
    allowance, sent = Allowance(LIMITS, (echo := Echo()).arena), []
    allowance.bytes = room = room or allowance.bytes
    transport = Mock(writelines=sent.extend, is_closing=bool, get_extra_info=lambda _: None)
    connection = Connection(Served(echo, Regions(), LIMITS, allowance), set())
    connection.connection_made(transport)
    data = data[:leaves_at]
    while data:
        buffer = connection.get_buffer(-1)
        size = min(sizes.pop() if sizes else len(data), len(data), len(buffer))
        buffer[:size], data = data[:size], data[size:]
        connection.buffer_updated(size)
        for _ in range(size % 3):
            await asyncio.sleep(0)
    for _ in range(0 if leaves_at else 100):
        await asyncio.sleep(0)
    connection.connection_lost(None)
    await asyncio.sleep(0)
    assert (allowance.requests, allowance.bytes) == (MOST_REQUESTS, room)
    assert echo.arena.put([Tensor("", "", (), bytes(len(echo.memory)))])
    return b"".join(sent).split(b"HTTP/1.1 ")[1:]


@given(
    st.lists(st.integers(0, len(REQUESTS) - 1), max_size=6),
    st.lists(st.integers(1, 300) | st.integers(1, 50_000), max_size=20),
    st.none() | st.integers(1, 1000) | st.integers(1, 200_000),
)
def test_replies_come_in_order(numbers, sizes, leaves_at):
    requests = [REQUESTS[number] for number in numbers]
    replies = asyncio.run(converse(b"".join(own[0] for own in requests), sizes, leaves_at))
    assert leaves_at or len(replies) == len(requests)
    for reply, (_, end, status) in zip(replies, requests, strict=False):
        assert (int(reply[:3]), reply.endswith(end)) == (status, True)


def test_a_body_that_is_refused_halfway_is_not_taken_for_requests():
    data = REQUESTS[0][0] + binary(40_000)[0] + REQUESTS[0][0]
    replies = asyncio.run(converse(data, [3000] * 20, None, room=1000))
    assert [int(own[:3]) for own in replies] == [200, 429, 200]

"""However a client's bytes are cut, it gets the same replies, and its claims are given back."""

import asyncio
import re
from unittest.mock import Mock

from hypothesis import given
from hypothesis import strategies as st

from asynctrt.server.calls import Answer
from asynctrt.server.limits import Allowance, Limits
from asynctrt.server.protocol.connections import Connection
from asynctrt.server.protocol.http_calls import Served
from asynctrt.server.regions import Regions
from tests.server.servers import as_json, written

LIMITS = Limits(body=500)
CHUNKED = b"POST /v2/repository/index HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n"
REQUESTS = {
    written("m", as_json([1])): b"200",
    written("m", as_json([1] * 200)): b"413",
    written("m", {}): b"400",
    b"GET /v2/health/live HTTP/1.1\r\n\r\n": b"200",
    b"POST /nowhere HTTP/1.1\r\ncontent-length: 3\r\n\r\nGET": b"404",
    CHUNKED + b"1\r\n{\r\n1\r\n}\r\n0\r\n\r\n": b"200",
    CHUNKED + b"200\r\n" + bytes(512) + b"\r\n0\r\n\r\n": b"413",
}


class Echo:
    async def infer(self, call):
        await asyncio.sleep(0)
        return Answer("1", call.inputs)

    async def ask(self, *_):
        return True


async def converse(data, sizes, leaves_at):
    served, sent = Served(Echo(), Regions(), LIMITS, Allowance(LIMITS)), []
    transport = Mock(writelines=sent.extend, is_closing=bool, get_extra_info=lambda _: None)
    (connection := Connection(served, set())).connection_made(transport)
    data = data[:leaves_at]
    while data:
        size = sizes.pop() if sizes else len(data)
        connection.data_received(data[:size])
        data = data[size:]
        for _ in range(size % 3):
            await asyncio.sleep(0)
    for _ in range(0 if leaves_at else 50):
        await asyncio.sleep(0)
    connection.connection_lost(None)
    await asyncio.sleep(0)
    whole = Allowance(LIMITS)
    assert (served.allowance.requests, served.allowance.bytes) == (whole.requests, whole.bytes)
    return re.findall(rb"HTTP/1.1 (\d+)", b"".join(sent))


@given(
    st.lists(st.sampled_from(list(REQUESTS)), max_size=6),
    st.lists(st.integers(1, 300), max_size=20),
    st.none() | st.integers(1, 1000),
)
def test_replies_come_in_order(requests, sizes, leaves_at):
    found = asyncio.run(converse(b"".join(requests), sizes, leaves_at))
    expected = [REQUESTS[own] for own in requests]
    assert found == (expected[: len(found)] if leaves_at else expected)

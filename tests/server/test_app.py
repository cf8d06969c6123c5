"""The ASGI app, mounted beside a program's own routes."""

import subprocess
import sys

import httpx
import pytest

import asynctrt
import asynctrt.server
from tests.models import TRIPLE, D, rows
from tests.sequences.models import COUNTER, LINK, state_after, step
from tests.server.conftest import NEEDS_THE_COMMAND
from tests.server.servers import as_json

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")


async def data(client, path, request):
    reply = await client.post(path, json=request)
    assert reply.status_code == 200, reply.text
    return reply.json()["outputs"][0]["data"]


async def test_it_mounts_and_follows_the_mapping_and_a_swap():
    pools, own = {}, pytest.importorskip("fastapi").FastAPI()
    own.get("/hello")(lambda: "there")
    own.mount("/triton", asynctrt.server.app(pools, max_body=1000))
    path = "/triton/v2/models/my model/infer"
    async with client_of(own) as client, asynctrt.open_pool(D, device="cpu") as pool:
        assert (await client.post(path, json=as_json(rows(0)))).status_code == 404
        pools["my model"] = pool
        assert await data(client, path, as_json(rows(0))) == [1, 3, 5, 7]
        await pool.swap(TRIPLE)
        assert await data(client, path, as_json(rows(0))) == [0, 3, 6, 9]
        assert (await client.post(path, json=as_json(rows(0, 100)))).status_code == 413
        assert (await client.get("/hello")).json() == "there"
        assert (
            'success_total{model="my model",version="1"} 2'
            in (await client.get("/triton/metrics")).text
        )
        assert (await client.post("/triton/v2/repository/models/a/load")).status_code == 403
        assert "system_shared_memory" not in (await client.get("/triton/v2")).json()["extensions"]


class Negation:
    """A `Servable` that is no pool."""

    def __init__(self, like):
        names = ("inputs", "outputs", "metadata", "devices", "streams", "max_batch", "batching")
        for name in (*names, "memory", "health", "statistics", "sequence"):
            setattr(self, name, getattr(like, name))

    async def infer(self, inputs, *, timeout, priority, outputs, on_device):
        return {"y": -inputs["x"]}


async def test_it_serves_whatever_is_servable():
    async with asynctrt.open_pool(D, device="cpu") as pool:
        async with client_of(asynctrt.server.app({"m": Negation(pool)})) as client:
            assert await data(client, "/v2/models/m/infer", as_json(rows(0))) == [0, -1, -2, -3]
            for path in ("/v2/models/m/config", "/v2/models/m/stats", "/metrics"):
                assert (await client.get(path)).status_code == 200
        with pytest.raises(asynctrt.InputError, match="open pools"):
            asynctrt.server.app({"m": asynctrt.BlockingPool(pool)})


async def test_a_closed_pool_is_unavailable():
    async with asynctrt.open_pool(D, device="cpu") as pool:
        app = asynctrt.server.app({"m": pool})
    async with client_of(app) as client:
        assert (await client.get("/v2/models/m/ready")).status_code == 400
        assert (await client.get("/v2/health/ready")).status_code == 400
        assert (await client.post("/v2/models/m/infer", json=as_json(rows(0)))).status_code == 503


async def test_a_pool_with_state_has_sequences():
    async with (
        asynctrt.open_pool(COUNTER, device="cpu", state=LINK) as pool,
        client_of(asynctrt.server.app({"m": pool})) as client,
    ):
        for value in (0, 1):
            flags = {"sequence_id": "a", "sequence_start": value == 0, "sequence_end": value == 1}
            found = await data(client, "/v2/models/m/infer", as_json(step(value), parameters=flags))
        assert [found] == (2 * state_after([0, 1])).tolist()
        flags["sequence_start"], outputs = True, [{"name": "y"}, {"name": "after"}]
        request = as_json(step(1), parameters=flags, outputs=outputs)
        reply = (await client.post("/v2/models/m/infer", json=request)).json()
        assert [reply["outputs"][1]["data"]] == state_after([1]).tolist()


async def test_what_is_not_a_mapping_of_pools_is_refused():
    for pools in ([], {"m": "model.onnx"}):
        with pytest.raises(asynctrt.InputError, match="mapping from names to open pools"):
            asynctrt.server.app(pools)


@NEEDS_THE_COMMAND
async def test_the_core_loads_none_of_the_server_and_a_missing_extra_is_named():
    program = (
        "import sys, asynctrt.cli.main\n"
        "assert not {'asynctrt.server', 'h2corn', 'httptools', 'msgspec'} & set(sys.modules)\n"
        "sys.modules['msgspec'] = None\n"
        "asynctrt.cli.main.app(['serve', 'model.onnx'])"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, "needs the serve extra" in done.stderr) == (1, True), done.stderr

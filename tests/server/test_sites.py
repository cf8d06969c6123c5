"""What a web page can send to a server on this machine."""

import pytest

from tests.models import D, rows
from tests.server.servers import Server, as_json, put

PLACE = {"shared_memory_region": "r", "shared_memory_byte_size": 16}
INTO_MEMORY = as_json(rows(0), outputs=[{"name": "y", "parameters": PLACE}])


def status(server, request=None, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return server.call("/v2/models/double/infer", request or as_json(rows(0)), headers)[0]


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "http://192.0.2.1:8000"},
        {"Origin": "http://localhost.other.example"},
        {"Origin": "null"},
        {"Host": "other.example:8000"},
        {"Host": "other.example", "Origin": "http://other.example"},
        {"Host": "127.0.0.1.other.example"},
        {"Host": "localhost:80@other.example"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
    ids=str,
)
def test_another_site_is_refused_on_every_route(server, headers):
    for path, body in (("/v2/models/double/infer", as_json(rows(0))), ("/metrics", None)):
        found, reply = server.call(path, body, headers)
        assert (found, "another site's" in reply["error"]) == (403, True)


@pytest.mark.parametrize(
    "headers",
    [
        *({"Host": own} for own in ("LocalHost.:1", "a.localhost", "[::1]:1", "0.0.0.0:8000")),
        {"Origin": "http://localhost:5173"},
        {"Origin": "http://127.0.0.1"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-User": "?1"},
    ],
    ids=str,
)
def test_this_machines_own_names_are_served(server, headers):
    assert status(server, **headers) == 200


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
def test_a_proxys_name_may_be_allowed_but_no_page_reaches_memory(tmp_path, root, memory, host):
    put(root, "double", D)
    flags = "--host", host, "--allow-host", "Models.example", "--shared-memory"
    with Server(tmp_path, "--model-repository", root, *flags) as server:
        server.client().register_system_shared_memory("r", memory.name, 64)
        page = {"Host": "models.example:443", "Origin": "https://models.example"}
        before = memory.read_bytes()
        assert (status(server, **page), status(server, Host="other.example")) == (200, 403)
        assert (status(server, INTO_MEMORY, **page), memory.read_bytes()) == (400, before)
        assert status(server, INTO_MEMORY, Host="models.example") == 200


def test_on_the_network_any_name_is_served(tmp_path, root):
    put(root, "double", D)
    with Server(tmp_path, "--model-repository", root, "--host", "0.0.0.0") as server:
        assert status(server, Host="models.example") == 200


def test_an_allowed_host_must_be_a_name(tmp_path):
    server = Server(tmp_path, "m.onnx", "--allow-host", "https://models.example")
    assert (server.process.wait(60), "--allow-host takes a name" in server.log) == (1, True)

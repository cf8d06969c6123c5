"""Names, serve.toml, logs, metrics, TLS and the key."""

import http.client
import json
import re
import shutil
import ssl
import subprocess
from contextlib import closing

import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException
from typer.testing import CliRunner

from asynctrt.cli.main import app
from tests import models
from tests.server.conftest import NEEDS_THE_COMMAND, WIDTH, scaled
from tests.server.scripts import stream
from tests.server.servers import Server, as_json, infer, inputs_for, put, same, until

X = models.rows(1)
TOML = """
model-repository = "models"
max_batch = 2
access_log = true
log_format = "json"

[models.best]
source = "models/a/1/model.onnx"
after = {y = "top_k(1)"}

[models.b]
max_batch = 5
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_each_model_has_its_own_name_and_options(tmp_path, root, encoding, newline):
    put(root, "a", scaled(2))
    other = put(root, "b", scaled(3)) / "1/model.onnx"
    (tmp_path / "serve.toml").write_text(TOML, encoding, newline=newline)
    with Server(tmp_path, "--config", tmp_path / "serve.toml", f"third={other}") as server:
        same(infer(client := server.client(), "best", X), 2 * X.max(1, keepdims=True))
        same(infer(client, "a", X), 2 * X)
        same(infer(server.client("grpc"), "third", X, request_id="r\n1"), 3 * X)
        rows = [client.get_model_config(name)["max_batch_size"] for name in ("a", "b", "third")]
        assert rows == [2, 5, 2]
        server.call("/v2/models/nothing", headers={"X-Request-Id": "two"})
    records = list(map(json.loads, server.log.splitlines()))
    assert all(re.fullmatch(r"\d{4}-.*T.*\.\d{3}Z", own["time"]) for own in records)
    named = [(own["id"], own["route"], own["status"]) for own in records if "id" in own]
    assert named == [("r\n1", "infer third", 200), ("two", "GET /v2/models/nothing", 404)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a = 1\nb = ", "line 2|end of document"),
        ("htp_port = 1", "htp_port is no option; try http_port"),
        ("http_port = 'x'", "serve.toml: http_port: .*valid int"),
        ("[models.m]\nhost = 'x'", "models.m.host is no option"),
        ("[models.m]\nmax_batch = 1.5", "models.m.max_batch: .*valid int"),
        ("[models.m]\nmax_batch = 0", r"\[models.m\].*max.batch"),
        ("[models.m]\nafter = {y = 'top_k('}", r"\[models.m\].*after"),
        ("[models.typo]\nstreams = 1", r"\[models.typo\] has no source"),
        ("models = 3", "each model needs a table"),
        ("tls_key = 'k'", "--tls-key needs --tls-cert"),
        ("tls_cert = 'serve.toml'", "need a PEM certificate"),
        ("api_key_file = 'serve.toml'", "must hold one key"),
        ("# caf\xe9", "is not UTF-8"),
    ],
)
@NEEDS_THE_COMMAND
def test_a_mistake_in_the_file_is_named(tmp_path, text, cause):
    (path := tmp_path / "serve.toml").write_text(text, "cp1252")
    result = CliRunner().invoke(app, ["serve", "m.onnx", "--config", str(path)])
    assert result.exit_code
    assert re.search(cause, result.output), result.output


def test_users_text_cannot_forge_a_line_of_the_log(tmp_path, root):
    put(root, "a\n2027 ERROR \x1b[2J", b"no model")
    with Server(tmp_path, "--model-repository", root, "--access-log") as server:
        server.call("/v2/models/%0Aforged%1B")
        until(lambda: "forged" in server.log)
    assert all(re.match(r"\d{4}-\S+Z (INFO|ERROR) ", own) for own in server.log.splitlines())
    assert "\x1b" not in server.log


def test_metrics_have_versions_and_tritons_names(tmp_path, root):
    for version in 1, 2:
        put(root, "m", scaled(2), "version_policy { all {} }", version)
    with Server(tmp_path, "--model-repository", root) as server:
        infer(server.client(), "m", models.rows(1, 3))
        lines = server.call("/metrics")[1].decode().splitlines()
    assert {
        'asynctrt_inference_count_total{model="m",version="2"} 3.0',
        'nv_inference_count{model="m",version="2"} 3.0',
        'nv_inference_request_success{model="m",version="1"} 0.0',
        'nv_inference_request_failure{model="m",reason="BACKEND",version="2"} 0.0',
    } <= set(lines)


def test_a_load_may_bring_a_config_but_no_files(tmp_path, root, protocol):
    put(root, "m", scaled(2), "max_batch_size: 8")
    with Server(tmp_path, "--model-repository", root, "--loading") as server:

        def rows():
            return server.call("/v2/models/m/config")[1]["max_batch_size"]

        (client := server.client(protocol)).load_model("m", config='{"max_batch_size": "16"}')
        for options, cause in [
            ({"config": '"a": 1'}, "failed to load 'm': the config in the request"),
            ({"config": '{"default_model_filename": "../../x.py"}'}, "outside"),
            ({"config": "{}", "files": {"file:1/model.py": b""}}, "only from the repository"),
        ]:
            with pytest.raises(InferenceServerException, match=cause):
                client.load_model("m", **options)
        with server.restarting():
            server.children("models")[0].kill()
        assert rows() == 16
        server.client(protocol).load_model("m")
        assert rows() == 8


def test_only_health_needs_no_key(tmp_path, root, monkeypatch):
    put(root, "m", scaled(2))
    monkeypatch.setenv("ASYNCTRT_API_KEY", "s3cret")
    with Server(tmp_path, "--model-repository", root) as server:
        for client in map(server.client, ("http", "grpc")):
            assert (client.is_server_live(), client.is_server_ready()) == (True, True)
            for given in "", "Bearer s3cre", "Basic s3cret":
                with pytest.raises(InferenceServerException, match="needs its key"):
                    infer(client, "m", X, headers={"authorization": given} if given else None)
            with pytest.raises(InferenceServerException, match="needs its key"):
                client.get_model_repository_index()
            same(infer(client, "m", X, headers={"authorization": "bearer s3cret"}), 2 * X)
        assert [server.call(path)[0] for path in ("/metrics", "/v2")] == [401, 401]
        with stream(server) as (client, reply):
            assert "UNAUTHENTICATED" in reply()[1].status()
        assert "ASYNCTRT_API_KEY" not in server.children("models")[0].environ()


def test_both_protocols_speak_tls(tmp_path, root):
    openssl = shutil.which("openssl") or pytest.skip("making a certificate needs openssl")
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    making = "req -x509 -newkey rsa:2048 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([openssl, *making.split(), "-out", certificate, "-keyout", key], check=True)
    (tmp_path / "secret").write_text("s3cret\r\n", "utf-8-sig")
    put(root, "m", scaled(2))
    put(root, "wide", models.double(f"n, {WIDTH}"))
    flags = "--tls-cert", certificate, "--tls-key", key, "--api-key-file", tmp_path / "secret"
    headers = {"authorization": "Bearer s3cret"}
    with Server(tmp_path, "--model-repository", root, *flags) as server:
        context = ssl.create_default_context(cafile=certificate)
        own = http.client.HTTPSConnection("127.0.0.1", server.ports["http"], context=context)
        with closing(own):
            own.request("POST", "/v2/models/m/infer", json.dumps(as_json(X)), headers)
            assert json.load(own.getresponse())["outputs"][0]["data"] == (2 * X[0]).tolist()
            raw = headers | {"inference-header-content-length": 0}
            for x in np.arange(6 * WIDTH, dtype="f").reshape(6, 1, WIDTH):
                own.request("POST", "/v2/models/wide/infer", x.tobytes(), raw)
                assert own.getresponse().read().endswith((2 * x + 1).tobytes())
        with tritonclient.grpc.InferenceServerClient(
            server.url("grpc"), ssl=True, root_certificates=certificate
        ) as client:
            same(client.infer("m", inputs_for(client, x=X), headers=headers).as_numpy("y"), 2 * X)
        with pytest.raises((ConnectionError, http.client.HTTPException)):
            server.call("/v2/health/live")

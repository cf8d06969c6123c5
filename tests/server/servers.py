"""A real server on loopback, and short ways to call it."""

import http.client
import json
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype

import asynctrt

PROTOCOLS = {"http": tritonclient.http, "grpc": tritonclient.grpc}
OWN_CONNECTION = [
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
]
_PATH = [Path(asynctrt.__file__).parents[1], Path(__file__).parents[2], *sys.path]
_PROGRAM = (
    f"import sys; sys.path[:] = {list(map(str, _PATH))!r}; "
    "from tests.server.launch import main; main(*sys.argv[1:])"
)


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return found


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    def __init__(self, folder, *flags, target="cpu", workers=1, inside=(), raises=False):
        """`inside` is a command that runs the server. With `raises`, a model's code will."""
        if sys.version_info < (3, 11):
            pytest.skip("asynctrt serve needs Python 3.11")
        self._faults = "Violations|inside the server" if raises else "Traceback|Violations"
        self.folder, self._clients = folder, ExitStack()
        own = ["--http-port", 0, "--grpc-port", 0, "--workers", workers]
        own += ["--device", "cpu"] if target == "cpu" else []
        command = [*inside, sys.executable, "-c", _PROGRAM, folder, target, "serve", *own, *flags]
        with (folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, start_new_session=True
            )

    def __enter__(self):
        try:
            until(lambda: self.starts() or self.process.poll() is not None, 150)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.process.kill()
            raise
        ports = re.search(r"HTTP on \S+:(\d+) and gRPC on \S+:(\d+)", self.log).groups()
        self.ports = dict(zip(PROTOCOLS, map(int, ports), strict=True))
        return self

    def __exit__(self, kind, *_):
        self._clients.close()
        (self.folder / "hold").unlink(missing_ok=True)
        try:
            status = self.stop()
        finally:
            self.process.kill()
        if kind or re.search(self._faults, self.log) or status not in (0, -signal.SIGKILL):
            print(self.log)
            assert kind, f"the server failed, and ended with status {status}"

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def starts(self):
        """The times that a models' process has finished loading."""
        return len(
            re.findall(r'( INFO |"message": ")(Ready\b|Serving, but)', self.log, re.MULTILINE)
        )

    def children(self, role):
        found = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                found += [child] * (child.cmdline()[3:4] == [role])
        return found

    def fronts(self):
        return self.children("front")

    @contextmanager
    def restarting(self):
        before = self.starts()
        yield
        until(lambda: self.starts() > before)

    def url(self, protocol):
        return f"127.0.0.1:{self.ports[protocol]}"

    def client(self, protocol="http"):
        return self._clients.enter_context(self.closing_client(protocol))

    def closing_client(self, protocol):
        options = {"channel_args": OWN_CONNECTION} if protocol == "grpc" else {}
        return closing(PROTOCOLS[protocol].InferenceServerClient(self.url(protocol), **options))

    def connect(self):
        own = socket.create_connection(("127.0.0.1", self.ports["http"]), timeout=60)
        return self._clients.enter_context(own)

    def call(self, path, body=None, headers=None):
        """The status, and the reply's JSON or else its bytes. With a body it is a POST."""
        if isinstance(body, dict):
            body = json.dumps(body)
        with closing(http.client.HTTPConnection(self.url("http"), timeout=150)) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            return read(connection.getresponse())

    def metric(self, name, model, reason=None):
        labels = f'model="{model}"' + (f',reason="{reason}"' if reason else "")
        line = re.escape(f"asynctrt_{name}{{{labels},version=")
        return float(re.findall(f"{line}.* (.*)", self.call("/metrics")[1].decode())[-1])

    def accepted(self, model):
        """The requests that are in its pool."""
        names = "inference_pending_request_count", "inference_running_request_count"
        return sum(self.metric(name, model) for name in names)

    def holding(self):
        return self.steered("hold")

    @contextmanager
    def steered(self, name):
        """See launch.py."""
        (self.folder / name).touch()
        try:
            yield
        finally:
            (self.folder / name).unlink(missing_ok=True)


def _not_json(word):
    raise AssertionError(f"JSON has no {word}")


def read(response):
    body = response.read()
    is_json = body and response.getheader("content-type") == "application/json"
    return response.status, json.loads(body, parse_constant=_not_json) if is_json else body


def reply_on(connection):
    (response := http.client.HTTPResponse(connection)).begin()
    return read(response)


def module_of(client):
    return PROTOCOLS["grpc" if "grpc" in type(client).__module__ else "http"]


def inputs_for(client, **arrays):
    inputs = []
    for name, array in arrays.items():
        datatype = np_to_triton_dtype(array.dtype)
        inputs.append(module_of(client).InferInput(name, list(array.shape), datatype))
        inputs[-1].set_data_from_numpy(array)
    return inputs


def infer(client, model, x, output="y", **options):
    return client.infer(model, inputs_for(client, x=x), **options).as_numpy(output)


def as_json(x, **more):
    tensor = {"name": "x", "shape": list(np.shape(x)), "datatype": "FP32"}
    return {"inputs": [{**tensor, "data": np.asarray(x).tolist()}], **more}


def written(model, body):
    """A whole request, for a bare socket."""
    text = json.dumps(body).encode()
    head = f"POST /v2/models/{model}/infer HTTP/1.1\r\ncontent-length: {len(text)}\r\n"
    return head.encode() + b"host: localhost\r\n\r\n" + text


def put(repository, name, model, config=None, version=1, file_name="model.onnx"):
    (folder := repository / name / str(version)).mkdir(parents=True, exist_ok=True)
    (folder / file_name).write_bytes(model)
    if config is not None:
        (folder.parent / "config.pbtxt").write_text(config)
    return folder.parent


def same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)

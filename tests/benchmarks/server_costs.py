"""A server's own CPU time for a request: `python -m tests.benchmarks.server_costs [CASE...]`.

It needs two cores and nghttp2's h2load, and no GPU. The server has one core and its clients the
other. Each model returns its input's first four values.

`--beside COMMAND` measures another server in the same rounds. The command's `{http}` and `{grpc}`
become ports, and it must serve models of the same names and tensors as `write` gives them.
"""

import argparse
import json
import os
import queue
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import grpc
import numpy as np
import psutil

from asynctrt.server.schema import SERVICE, InferRequest, StreamResponse
from tests.benchmarks.report import Report
from tests.models import model
from tests.server.scripts import each, ensemble, ports
from tests.server.servers import put, until

ROUNDS, SECONDS = 5, 0.6
SIZES = {"tiny": 16, "image": 150_528, "large": 5_000_000, "pipeline": 16}


class Case(NamedTuple):
    model: str
    protocol: str
    clients: int

    def __str__(self):
        return "-".join(map(str, self))


CASES = [
    *(Case("tiny", way, n) for way in ("http", "json", "grpc", "stream") for n in (256, 16, 1)),
    *(Case("image", way, 64) for way in ("http", "json", "grpc")),
    *(Case("large", way, 4) for way in ("http", "grpc")),
    *(Case("pipeline", "http", n) for n in (256, 1)),
]


def write(root):
    bounds = {name: np.array([n]) for name, n in (("start", 0), ("end", 4), ("axis", 1))}
    for name in ("tiny", "image", "large"):
        signature = f"(uint8[n, {SIZES[name]}] x) => (uint8[n, 4] y)"
        put(root, name, model(signature, "y = Slice(x, start, end, axis)", **bounds))
    for name, width in ("before", 16), ("after", 4):
        config = f"max_batch_size: 32 {ports(*[f'UINT8 {width}'] * 2)} dynamic_batching {{}}"
        each(root, name, "give(y=get(r))", config)
    config = f"max_batch_size: 32 {ports('UINT8 16', 'UINT8 4')}"
    ensemble(root, "pipeline", config, "before x=x y=a", "tiny x=a y=b", "after x=b y=y")


@contextmanager
def serving(command, core):
    """Gives its process and its ports."""
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        own = {"http": one.getsockname()[1], "grpc": two.getsockname()[1]}

    def is_ready():
        assert process.poll() is None, "the server ended"
        with suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{own['http']}/v2/health/ready")

    words = ["taskset", "-c", str(core), *shlex.split(command.format(**own))]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            until(is_ready)
            yield psutil.Process(process.pid), own
        finally:
            process.terminate()


def cpu_times(server):
    """Seconds, by the role of each process."""
    found = {}
    for process in server, *server.children(recursive=True):
        role = next((own for own in process.cmdline()[3:4] if own.isalpha()), "other")
        threads = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
        found[role] = found.get(role, 0) + sum(int(t.read_text().split()[0]) for t in threads) / 1e9
    return found


def message_for(case, x):
    message = InferRequest(model_name=case.model, raw_input_contents=[x.tobytes()])
    message.inputs.add(name="x", datatype="UINT8", shape=x.shape)
    return message


def by_h2load(case, x, own, folder, count):
    tensor = {"name": "x", "datatype": "UINT8", "shape": x.shape}
    url = f"http://127.0.0.1:{own['http']}/v2/models/{case.model}/infer"
    flags = ["--h1", "-c", case.clients]
    if case.protocol == "json":
        body = json.dumps({"inputs": [{**tensor, "data": x.ravel().tolist()}]}).encode()
    elif case.protocol == "http":
        tensor["parameters"] = {"binary_data_size": x.nbytes}
        head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}})
        body = head.encode() + x.tobytes()
        flags += ["-H", f"inference-header-content-length: {len(head)}"]
    else:
        data = message_for(case, x).SerializeToString()
        body, connections = len(data).to_bytes(5, "big") + data, min(case.clients, 8)
        url = f"http://127.0.0.1:{own['grpc']}/{SERVICE.full_name}/ModelInfer"
        flags = ["-c", connections, "-m", case.clients // connections]
        flags += ["-H", "content-type: application/grpc", "-H", "te: trailers"]
    (folder / "body").write_bytes(body)
    command = ["h2load", *flags, "-n", count, "-d", folder / "body", url]
    text = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=True
    ).stdout
    assert f"{count} 2xx" in text, text


def by_a_stream(case, x, own, folder, count):
    """Each request has an id of its own."""
    message, room = message_for(case, x), queue.SimpleQueue()

    def requests():
        for number in range(count):
            if number >= case.clients:
                room.get()
            message.id = str(number)
            yield message.SerializeToString()

    with grpc.insecure_channel(f"127.0.0.1:{own['grpc']}") as channel:
        for data in channel.stream_stream(f"/{SERVICE.full_name}/ModelStreamInfer")(requests()):
            reply = StreamResponse.FromString(data)
            assert list(reply.infer_response.raw_output_contents) == [x[0, :4].tobytes()], reply
            room.put(None)


def measure(case, server, own, folder, count):
    """Microseconds for a request by role, and requests a second."""
    x = np.random.default_rng(0).integers(256, size=(1, SIZES[case.model]), dtype=np.uint8)
    before, started = cpu_times(server), time.perf_counter()
    (by_a_stream if case.protocol == "stream" else by_h2load)(case, x, own, folder, count)
    rate = count / (time.perf_counter() - started)
    times = {role: 1e6 * (now - before[role]) / count for role, now in cpu_times(server).items()}
    return times, rate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="Parts of names such as tiny-grpc-256.")
    parser.add_argument("--beside", action="append", default=[])
    arguments, report = parser.parse_args(), Report()
    first, second, *_ = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [second])
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        write((folder := Path(name)) / "models")
        ours = f"{sys.executable} -P -m asynctrt serve --model-repository {folder}/models"
        ours += " --device cpu --workers 1 --http-port {http} --grpc-port {grpc}"
        servers = [stack.enter_context(serving(own, first)) for own in (ours, *arguments.beside)]
        for case in CASES:
            if arguments.cases and not any(part in f"{case} " for part in arguments.cases):
                continue
            report.heading(str(case))
            count = 10 * case.clients
            for _ in range(2):
                rate = min(measure(case, *own, folder, count)[1] for own in servers)
                count = max(round(rate * SECONDS), case.clients)
            rounds = [
                [measure(case, *own, folder, count) for own in servers] for _ in range(ROUNDS)
            ]
            for number, own in enumerate(zip(*rounds, strict=True)):
                times, rate = min(own, key=lambda found: sum(found[0].values()))
                parts = "".join(f"; {role} {us:,.0f}" for role, us in times.items() if us >= 0.5)
                figure = f"{sum(times.values()):,.1f} us at {rate:,.0f} a second{parts}"
                report.figure(f"server {number + 1}" if number else "asynctrt", figure)


if __name__ == "__main__":
    main()

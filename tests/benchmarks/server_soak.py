"""`asynctrt serve` for ten minutes, with clients that leave and stall among those that do not.

It needs no GPU: `python -m tests.benchmarks.server_soak [SECONDS]`.
"""

import random
import socket
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from tritonclient.utils import InferenceServerException

from tests.benchmarks.report import Report
from tests.conftest import why_no_gpu
from tests.models import double, rows
from tests.sequences.models import COUNTER, state_after, step
from tests.server.conftest import STATEFUL, WIDTH
from tests.server.servers import (
    PROTOCOLS,
    Server,
    as_json,
    infer,
    inputs_for,
    put,
    until,
    written,
)

SECONDS, IDLE, MIB = 600, 3, 1 << 20


def steady(protocol):
    def act(server, chance):
        with server.closing_client(protocol) as client:
            for _ in range(50):
                x = rows(chance.randrange(1000), chance.randint(1, 4), WIDTH)
                yield "right" if np.array_equal(infer(client, "wide", x), 2 * x + 1) else "wrong"

    return act


def in_a_sequence(server, chance):
    """Half of them are left open, to expire."""
    number, ends, values, sent = chance.getrandbits(60), chance.random() < 0.5, [], []
    with server.closing_client(chance.choice(list(PROTOCOLS))) as client:
        for turn in range(20):
            values.append(chance.randrange(100))
            flags = {"sequence_start": turn == 0, "sequence_end": ends and turn == 19}
            sent.append(time.monotonic())
            try:
                y = infer(client, "counter", step(values[-1]), sequence_id=number, **flags)
            except InferenceServerException as error:
                if not (
                    turn and "is not open" in str(error) and time.monotonic() - sent[-2] > IDLE
                ):
                    raise
                yield "stalled"  # The machine held this client up until its sequence expired.
                return
            yield "right" if np.array_equal(y, 2 * state_after(values)) else "wrong"


def leaving_grpc(server, chance):
    with server.closing_client("grpc") as client:
        inputs = inputs_for(client, x=rows(0, 2, WIDTH))
        client.start_stream(lambda result, error: None)
        for _ in range(5):
            client.async_stream_infer("wide", inputs)
        call = client.async_infer("wide", inputs, lambda result, error: None)
        time.sleep(chance.random() * 0.02)
        call.cancel()
        client.stop_stream(cancel_requests=True)
    yield "left"


def misbehaving(server, chance):
    """Each sends some or all of a request, or many whose answers it never reads."""
    request, kept = written("wide", as_json(rows(0, 1, WIDTH))), []
    for _ in range(10):
        connection = socket.create_connection(("127.0.0.1", server.ports["http"]), timeout=1)
        with suppress(OSError):
            cut = chance.choice([20, chance.randrange(len(request)), len(request)])
            connection.sendall(
                request[:cut] * (chance.choice([1, 30]) if cut == len(request) else 1)
            )
        time.sleep(chance.random() * 0.02)
        if chance.random() < 0.5:
            connection.close()
            yield "left"
        else:
            kept.append(connection)
            yield "stalled"
    time.sleep(chance.random() * 2 * IDLE)
    for connection in kept:
        connection.close()


def load(server, seconds, seed):
    def keep_on(act, chance):
        counts, end = Counter(), time.monotonic() + seconds
        while time.monotonic() < end:
            try:
                counts.update(act(server, chance))
            except Exception as error:
                print(f"{act.__name__}: {error}", flush=True)
                counts["lost"] += 1
        return counts

    acts = [steady("http"), steady("grpc"), in_a_sequence, leaving_grpc, misbehaving] * 2
    with ThreadPoolExecutor(len(acts)) as threads:
        chances = [random.Random(f"{seed} {n}") for n in range(len(acts))]
        counts = sum(threads.map(keep_on, acts, chances), Counter())
    time.sleep(2 * IDLE)
    until(lambda: not server.metric("open_sequences", "counter") + server.accepted("wide"))
    return counts


def holdings(processes):
    """The shared memory has a fixed size, and is left out."""
    memories = [process.memory_info() for process in processes]
    private = sum(own.rss - own.shared for own in memories) / MIB
    return private, sum(process.num_fds() for process in processes)


def run(report, seconds=SECONDS):
    report.heading(f"asynctrt serve for {seconds} s, with clients that leave and stall")
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "models")
        put(root, "wide", double(f"n, {WIDTH}"))
        put(root, "counter", COUNTER, STATEFUL % (IDLE * 10**6, 1024))
        flags, target = ("--idle-timeout", IDLE), "cpu" if why_no_gpu() else "gpu"
        with Server(
            root.parent, "--model-repository", root, *flags, target=target, workers=2
        ) as own:
            processes = [supervisor := psutil.Process(own.process.pid), *supervisor.children()]
            counts, held = Counter(), []
            for number in range(10):
                counts += load(own, seconds / 10, number)
                held.append(holdings(processes))
            is_intact = supervisor.children() == processes[1:]
    report.figure(
        "Right, left, stalled", ", ".join(f"{counts[n]:,}" for n in ("right", "left", "stalled"))
    )
    is_sound = is_intact and not counts["wrong"] + counts["lost"]
    report.target("Wrong; lost", f"{counts['wrong']}; {counts['lost']}", "none", is_sound)
    memory, descriptors = zip(*held, strict=True)
    report.figure("Private memory after each tenth", " ".join(f"{n:.0f}" for n in memory) + " MiB")
    growth = max(memory[5:]) / max(memory[:5]) - 1
    report.target(
        "The second half's most, over the first's", f"{growth:+.1%}", "2%", growth <= 0.02
    )
    value = f"{descriptors[0]}, {descriptors[-1]}"
    report.target(
        "Descriptors, first and last", value, "no more", descriptors[-1] <= descriptors[0]
    )


if __name__ == "__main__":
    run(found := Report(), *map(int, sys.argv[1:]))
    sys.exit(bool(found.missed))

"""`asynctrt serve` for ten minutes, while its processes are killed at random.

It needs no GPU: `python -m tests.benchmarks.server_kills [SECONDS]`. One front and the models'
process are spared in the second half, so that a leak in them would show.
"""

import http.client
import queue
import random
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
from tests.benchmarks.server_soak import holdings
from tests.conftest import why_no_gpu
from tests.models import D, rows
from tests.server.scripts import DECOUPLED, each, ensemble, floats, ports, python, stream
from tests.server.servers import Server, as_json, infer, inputs_for, put, until
from tests.server.test_python import REPEAT

SECONDS, PATIENCE, BETWEEN_KILLS = 600, 60, 3
ROWS = f"max_batch_size: 8 {ports('FP32 4', 'FP32 4')}"
STATE = 'state { input_name: "h" output_name: "after" data_type: TYPE_FP32 dims: [1] }'


def write(root):
    put(root, "double", D)
    each(
        root,
        "negate",
        "give(y=-get(r))",
        f"{ROWS} dynamic_batching {{}} instance_group {{ count: 2 }}",
    )
    ensemble(root, "whole", ROWS, "negate x=x y=a", "double x=a y=b", "negate x=b y=y")
    python(root, "repeat", REPEAT, ports() + DECOUPLED)
    total = 'give(y=get(r) + get(r, "h"), after=get(r) + get(r, "h"))'
    steps = "max_sequence_idle_microseconds: 3000000 oldest { max_candidate_sequences: 4096 }"
    each(root, "sums", total, f"{ports()} sequence_batching {{ {steps} {STATE} }}")


def over_http(server, chance):
    x = rows(chance.randrange(1000), chance.randint(1, 4))
    status, reply = server.call("/v2/models/whole/infer", as_json(x))
    if status != 200:
        raise InferenceServerException(reply["error"], str(status))
    yield reply["outputs"][0]["data"] == (2 * x - 1).ravel().tolist()


def over_grpc(server, chance):
    with server.closing_client("grpc") as client:
        for _ in range(50):
            x = rows(chance.randrange(1000), chance.randint(1, 4))
            yield np.array_equal(infer(client, "whole", x, client_timeout=PATIENCE), 2 * x - 1)


def in_a_sequence(server, chance):
    number, total = chance.getrandbits(60), 0
    with server.closing_client("grpc") as client:
        for turn in range(20):
            total += (value := chance.randrange(100))
            flags = {"sequence_id": number, "sequence_start": not turn, "sequence_end": turn == 19}
            yield infer(client, "sums", floats(value), client_timeout=PATIENCE, **flags) == total


def decoupled(server, chance):
    with stream(server) as (client, reply):
        x = floats(*chance.sample(range(1000), 20))
        client.async_stream_infer("repeat", inputs_for(client, x=x))
        for value in x:
            result, error = reply()
            if error:
                raise error
            yield result.as_numpy("y") == value


def outcome_of(error):
    """A request may fail only by saying that a process has ended."""
    if isinstance(error, queue.Empty | TimeoutError) or "DEADLINE" in str(error):
        return "hung"
    words = "503", "UNAVAILABLE", "replaced", "has ended", "is not open", "no longer in valid state"
    is_cut = isinstance(error, ConnectionError | http.client.HTTPException)
    return "refused" if is_cut or any(own in str(error) for own in words) else "wrong"


def load(server, seconds, seed, spared):
    def keep_on(act, chance):
        counts = Counter()
        while time.monotonic() < end:
            try:
                counts.update("right" if own else "wrong" for own in act(server, chance))
            except Exception as error:
                counts[outcome := outcome_of(error)] += 1
                if outcome != "refused":
                    print(f"{act.__name__}: {error!r} {error}", flush=True)
                time.sleep(0.05)
        return counts

    def kill(chance):
        counts = Counter()
        while time.monotonic() < end - BETWEEN_KILLS:
            time.sleep(BETWEEN_KILLS)
            [role] = chance.choices(["python", "front", "models"], [7, 2, 1])
            with suppress(IndexError, psutil.NoSuchProcess):
                models = server.children("models")
                found = models[0].children() if role == "python" else server.children(role)
                chance.choice([own for own in found if own not in spared]).kill()
                counts[role] += 1
        return counts

    acts, end = [over_http, over_grpc, in_a_sequence, decoupled] * 2, time.monotonic() + seconds
    with ThreadPoolExecutor(len(acts) + 1) as threads:
        kills = threads.submit(kill, random.Random(seed))
        chances = [random.Random(f"{seed} {n}") for n in range(len(acts))]
        return sum(threads.map(keep_on, acts, chances), Counter()) + kills.result()


def is_whole(server):
    with suppress(OSError, http.client.HTTPException):
        return server.call("/v2/health/ready")[0] == 200 and len(server.fronts()) == 2
    return False


def run(report, seconds=SECONDS):
    report.heading(f"asynctrt serve for {seconds} s, with a process killed every {BETWEEN_KILLS} s")
    with tempfile.TemporaryDirectory() as folder:
        write(root := Path(folder, "models"))
        target, counts, held, spared = "cpu" if why_no_gpu() else "gpu", Counter(), [], []
        with Server(root.parent, "--model-repository", root, target=target, workers=2) as server:
            for number in range(10):
                if number == 5:
                    until(lambda: is_whole(server))
                    spared = [psutil.Process(server.process.pid), server.fronts()[0]]
                    spared += server.children("models")
                counts += load(server, seconds / 10, number, spared)
                held += [holdings(spared)[0]] * bool(spared)
    for names in ("right", "refused"), ("python", "front", "models"):
        report.figure(", ".join(names).capitalize(), ", ".join(f"{counts[n]:,}" for n in names))
    is_sound = counts["right"] and not counts["wrong"] + counts["hung"]
    report.target("Wrong; hung", f"{counts['wrong']}; {counts['hung']}", "none", is_sound)
    value = " ".join(f"{n:.0f}" for n in held) + " MiB"
    report.target("The spared processes' memory", value, "within 2%", held[-1] <= 1.02 * held[1])


if __name__ == "__main__":
    run(found := Report(), *map(int, sys.argv[1:]))
    sys.exit(bool(found.missed))

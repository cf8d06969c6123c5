"""MiniLM from strings, through each interface, beside ready tensors and sentence-transformers.

`python -m tests.benchmarks.texts FOLDER` takes sentence-transformers/all-MiniLM-L6-v2's files.
"""

import asyncio
import itertools
import json
import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import asynctrt
from asynctrt.pool.pool import router_of
from tests.benchmarks import rounds
from tests.benchmarks.report import Report
from tests.server.servers import Server

PROSE = " ".join(" ".join(topics.values()).split())
SHORT = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z]* [\w ,;'\"()-]+\.(?= [A-Z])", PROSE)))
np.random.default_rng(0).shuffle(SHORT)
LONG = [" ".join(SHORT[n : n + 4 + n % 9]) for n in range(len(SHORT))]
IN_A_CALL, CLIENTS = 32, 48
PEER, READY = "sentence-transformers, fp16, batches of 512", "Ready tensors, 256 callers"


@cache
def _peer(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cuda").half()


def _peers_rate(folder, texts):
    model, start = _peer(folder), time.perf_counter()
    model.encode(texts, batch_size=512)
    return len(texts) / (time.perf_counter() - start)


async def in_lists(pool, texts):
    lists = [texts[n : n + IN_A_CALL] for n in range(0, len(texts) - IN_A_CALL, IN_A_CALL)]
    return IN_A_CALL * await rounds.in_turn(pool.infer, lists, callers=CLIENTS)


async def blocking_map(pool, texts):
    def run():
        with asynctrt.BlockingPool(pool).map(itertools.cycle(texts)) as results:
            count, start = 0, time.perf_counter()
            while time.perf_counter() < start + rounds.scaled(rounds.SECONDS):
                count += len(list(itertools.islice(results, 256)))
            return count / (time.perf_counter() - start)

    return await asyncio.to_thread(run)


async def served(server, texts):
    bodies = (
        json.dumps({"input": texts[n : n + IN_A_CALL], "encoding_format": "base64", "model": name})
        for name in [server.model]
        for n in range(0, len(texts) - IN_A_CALL, IN_A_CALL)
    )
    head = "POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{}"
    calls = itertools.cycle([head.format(len(body), body).encode() for body in bodies])

    async def call(connection):
        reader, writer = connection
        writer.write(next(calls))
        reply = await reader.readuntil(b"\r\n\r\n")
        assert reply.startswith(b"HTTP/1.1 200"), reply
        await reader.readexactly(int(re.search(rb"length: (\d+)", reply)[1]))

    opened = partial(asyncio.open_connection, "127.0.0.1", server.ports["http"], limit=1 << 20)
    connections = [await opened() for _ in range(CLIENTS)]
    rate = await rounds.throughput(call, connections)
    for _, writer in connections:
        writer.close()
    return IN_A_CALL * rate


def ready_tensors(pool, texts):
    """The pool's own engine, given each text's tokens by itself."""
    router = router_of(pool)
    tokens = (router.raw.collator.collate([text]) for text in texts)
    feeds = [
        {name: row[:, : lot.notes["tokens"][0]].copy() for name, row in lot.groups[0][1].items()}
        for lot in tokens
    ]
    runner = router.root.engines[0].runner

    async def infer(feed):
        await runner.submit_and_wait(runner.admit(feed))

    return partial(rounds.in_turn, infer, feeds)


async def main(folder, ready):
    report, loop = Report(), asyncio.get_running_loop()
    async with AsyncExitStack() as stack:
        other = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        peer = partial(loop.run_in_executor, other, _peers_rate, folder)
        warming, start = peer(SHORT), time.perf_counter()
        pool = await stack.enter_async_context(asynctrt.open_pool(folder, precision="fp16"))
        report.figure("The open", f"{time.perf_counter() - start:.1f} s")
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = Server(logs, folder, "--precision", "fp16", target="gpu", workers=4)
        stack.enter_context(server).model = folder.name
        await warming
        await ready(pool)
        for texts, times in ((SHORT, 4), (LONG, 1)):
            tokens = (await pool.infer(texts, outputs=["tokens"]))["tokens"]
            report.heading(f"Texts of {tokens.mean():.0f} tokens on average")
            measures = {
                PEER: partial(peer, texts * times),
                READY: ready_tensors(pool, texts),
                "map": partial(rounds.map_throughput, pool, partial(itertools.cycle, texts)),
                "256 callers": partial(rounds.in_turn, pool.infer, texts),
                f"{CLIENTS} callers, {IN_A_CALL} texts each": partial(in_lists, pool, texts),
                "The blocking client's map": partial(blocking_map, pool, texts),
                "/v1/embeddings": partial(served, server, texts),
            }
            found = await rounds.interleave(report, measures, "a second")
            for name, (rate, _) in list(found.items())[2:]:
                shares = rate / found[PEER][0], rate / found[READY][0]
                report.figure(name, "{:.1f} times the peer; {:.0%} of ready".format(*shares))
            alone = await rounds.latency(partial(pool.infer, texts[0]))
            report.figure("One caller", f"{alone:,.0f} us")


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), lambda _: asyncio.sleep(0)))

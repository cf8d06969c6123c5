"""A blocking pool in a process that exits or forks."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.serving.conftest import GPU

pytestmark = pytest.mark.parametrize("where", ["cpu", GPU])

START = """
import atexit, itertools, logging, os, sys, threading, time, warnings
from asynctrt import AsyncTRTError, PoolClosedError
from asynctrt.blocking import open_blocking
from tests.models import D, rows
from tests.pool.checks import assert_doubled

logging.getLogger("asynctrt.backends.tensorrt.library").disabled = True  # Unsupported GPUs.
warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
pool = open_blocking(D, device=sys.argv[1], max_batch=8)

def load():
    def call():
        try:
            while True:
                assert_doubled(pool.infer(rows(1)), rows(1))
        except PoolClosedError:
            pass

    for _ in range(4):
        threading.Thread(target=call, daemon=True).start()
    while pool.statistics().answered < 50:
        time.sleep(0.001)
"""


def start(code, where):
    return subprocess.Popen(
        [sys.executable, "-c", START + textwrap.dedent(code), where.replace("gpu", "cuda")],
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    try:
        return *process.communicate(timeout=90), process.returncode
    finally:
        process.kill()


@pytest.mark.parametrize(
    "code",
    [
        "load()",
        "load(); atexit.register(pool.close)",
        "mapping = pool.map(itertools.repeat(rows(1))); next(mapping.__enter__())",
    ],
    ids=["daemon threads", "closed at exit", "a map"],
)
def test_exit_without_closing(code, where):
    assert finish(start(code, where)) == ("", "", 0)


AFTER_MAIN = pytest.mark.skipif(
    (3, 12) <= sys.version_info < (3, 12, 3), reason="this Python then starts no thread"
)


@AFTER_MAIN
def test_a_thread_may_go_on_after_the_main_thread_has_ended(where):
    code = """
        def call():
            threading.main_thread().join()
            print(pool.infer(rows(0))["y"])

        threading.Thread(target=call).start()
    """
    assert finish(start(code, where)) == ("[[1. 3. 5. 7.]]\n", "", 0)


@AFTER_MAIN
def test_and_may_then_build_open_pin_and_decode(where):
    code = """
        import contextlib, anyio, asynctrt
        from asynctrt.vision import Frame, Projector
        from tests.vision.conftest import simulate_warps
        from tests.vision.files import ASTRONAUT, saved
        from tests.vision.pictures import SAME, echo

        async def work():
            engine = await anyio.to_thread.run_sync(lambda: asynctrt.build(D, progress=False))
            async with asynctrt.open_pool(engine) as own, asynctrt.pinned(rows(0)) as x:
                print((await own.infer(x))["y"])
            async with asynctrt.open_pool(echo("8, 8, 3"), device="cuda", streams=1) as own:
                frames = [Frame.encoded(saved(ASTRONAUT, "PNG")) for _ in range(8)]
                requests = [own.submit(Projector(own).project(f, SAME)) for f in frames]
                print({(await request.result())["y"].shape for request in requests})

        def call():
            threading.main_thread().join()
            with simulate_warps() if sys.argv[1] == "cpu" else contextlib.nullcontext() as fake:
                if fake:
                    fake.loop_thread = None
                anyio.run(work)

        threading.Thread(target=call).start()
    """
    assert finish(start(code, where)) == ("[[1. 3. 5. 7.]]\n{(1, 8, 8, 3)}\n", "", 0)


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_exit_by_ctrl_c(where):
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        load()
        print("busy", flush=True)
        while True:
            pool.infer(rows(2))
    """
    process = start(code, where)
    assert process.stdout.readline() == "busy\n"
    process.send_signal(signal.SIGINT)
    _, errors, status = finish(process)
    assert status == -signal.SIGINT
    assert (errors.count("Traceback"), errors.splitlines()[-1]) == (1, "KeyboardInterrupt")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_refused_and_the_parent_goes_on(where):
    code = """
        import gc
        from asynctrt.backends.cpu import CpuBackend

        load()
        with pool.map(itertools.repeat(rows(1))) as results:
            next(results)
            if not (child := os.fork()):
                for method in (pool.infer, pool.map, pool.swap, pool.refit):
                    try:
                        method([])
                    except AsyncTRTError as error:
                        print("fork" in str(error))
                print(pool.health.state)
                pool.close()
                if sys.argv[1] == "cpu":
                    assert_doubled(open_blocking(D, device="cpu").infer(rows(2)), rows(2))
                gc.collect()
                sys.exit()
            assert (status := os.waitpid(child, 0)[1]) == 0, status
            for outputs in itertools.islice(results, 200):
                assert_doubled(outputs, rows(1))

        # A timeout needs the pool's timer, which the child inherited.
        if sys.argv[1] == "cpu":
            release, run = threading.Event(), CpuBackend.run
            CpuBackend.run = lambda *arguments: release.wait() and run(*arguments)
            try:
                pool.infer(rows(1), timeout=0.05)
            except TimeoutError:
                release.set()
        assert_doubled(pool.infer(rows(3)), rows(3))
        print(pool.health.state)
    """
    assert finish(start(code, where)) == ("True\n" * 4 + "broken\nok\n", "", 0)

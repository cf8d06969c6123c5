"""Calls from many threads, while pools come and go; and the end of a session."""

import copy
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from asynctrt import InferenceSession, PoolClosedError
from tests.serving.conftest import PATIENCE, until
from tests.session.conftest import assert_same, numbers
from tests.session.models import WIDE
from tests.session.test_ranges import ON_GPUS


def check(session, width, seed=0):
    x = numbers(1, width, seed=seed)
    assert_same(session.run(None, {"x": x}), [2 * x + 1])


def test_calls_from_several_threads_merge(gate):
    with InferenceSession(WIDE, device="cpu", streams=1) as session, ThreadPoolExecutor(9) as pool:
        check(session, 4)
        with gate:
            calls = [pool.submit(check, session, 4, seed) for seed in range(9)]
            until(lambda: session.pool.statistics().requests == 10)
        for call in calls:
            call.result()
        assert session.pool.statistics().batches <= 3


@ON_GPUS
def test_every_call_is_answered_while_the_range_widens(make, opens):
    session, widths = make(WIDE), [1 + n * n % (1 + 6 * n) for n in range(170)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(check, [session] * len(widths), widths, range(len(widths))))
    highs = [high[1] for _, high in opens.ends("x")]
    assert highs == sorted(set(highs))
    assert highs[-1] == 1024


def test_a_closed_session_refuses_calls(make):
    used, unused = make(WIDE), make(WIDE)
    check(used, 4)
    for session in (used, unused):
        session.close()
        with pytest.raises(PoolClosedError, match="is closed"):
            check(session, 4)


def test_a_session_that_is_dropped_closes(device):
    before = set(threading.enumerate())
    session = InferenceSession(WIDE, device=device)
    check(session, 4)
    check(session, 200)
    (loop,) = [t for t in set(threading.enumerate()) - before if t.name == "asynctrt-loop"]
    del session
    loop.join(PATIENCE)
    assert not loop.is_alive()


@pytest.mark.parametrize(
    "send", [lambda s: pickle.loads(pickle.dumps(s)), copy.copy, copy.deepcopy]
)
def test_a_copy_has_a_pool_of_its_own(send, make):
    check(session := make(WIDE), 4)
    with send(session) as other:
        session.close()
        check(other, 4)
        assert other.pool.streams == 2


FORKS = """
import os, sys, asynctrt
model = sys.stdin.buffer.read()
used, unused = (asynctrt.InferenceSession(model, device="cpu") for _ in range(2))
used.run(None, {"x": [[1]]})
if not os.fork():
    for width in (1, 200):
        try:
            used.run(None, {"x": [[1] * width]})
        except asynctrt.AsyncTRTError as error:
            print("after forking" in str(error))
    used.close()
    print(unused.run(None, {"x": [[2]]})[0].item())
    sys.exit()
print(os.wait()[1], used.run(None, {"x": [[3]]})[0].item())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it needs fork")
def test_a_fork_and_an_exit_with_open_sessions():
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKS]
    done = subprocess.run(command, input=WIDE, capture_output=True, timeout=PATIENCE, check=True)
    assert (done.stdout.decode().split(), done.stderr) == (["True", "True", "5.0", "0", "7.0"], b"")

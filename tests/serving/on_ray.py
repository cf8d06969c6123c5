"""The deployment and the stage on a real Ray. test_ray.py runs this in a process of its own."""

from tests.serving.local_ray import local_ray, processes, psutil  # isort: skip  # Before Ray.

import asyncio
import ipaddress
import os
import re
import socket
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import ray
from ray import serve

from asynctrt import AsyncTRTError, InputError
from asynctrt.ray import PoolDeployment, PoolStage
from tests import models
from tests.models import D, rows
from tests.pool.checks import assert_doubled
from tests.serving.ray_actors import DoomedStage, SteerableDeployment

PAGE = Path(__file__).parents[2] / "docs/ray.md"


def free_port():
    """Above Ray's own, and below those that the system hands out, so that it stays free."""
    for port in range(20_000 + os.getpid() % 10_000, 32_768):
        with suppress(OSError), socket.socket() as trial:
            trial.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no port is free")


@pytest.fixture(scope="module")
def port():
    with local_ray(port := free_port()):
        ray.data.DataContext.get_current().enable_progress_bars = False
        yield port


@pytest.fixture(scope="module")
def handle(port):
    deployment = SteerableDeployment.options(health_check_period_s=0.2)
    yield serve.run(deployment.bind(D, device="cpu", streams=1), name="double", route_prefix=None)
    serve.delete("double")


# Ray Serve


def test_requests_get_their_own_answers_and_errors(handle):
    replies = [handle.infer.remote(rows(value, 1 + value % 3)) for value in range(40)]
    for value, reply in enumerate(replies):
        assert_doubled(reply.result(), rows(value, 1 + value % 3))
    with pytest.raises(InputError, match="input 'x'"):
        handle.infer.remote({"x": rows(1, width=5)}).result()
    with pytest.raises(InputError, match="no output 'z'"):
        handle.infer.remote(rows(1), outputs=["z"]).result()
    with pytest.raises(TimeoutError):
        handle.infer.remote(rows(1), timeout=0).result()


def test_serve_lets_a_whole_batch_gather_and_cancels(handle):
    def wait_for(**counts):
        while any(getattr(handle.statistics.remote().result(), k) != n for k, n in counts.items()):
            pass

    handle.hold.remote().result()
    replies = [handle.infer.remote(rows(0))]
    wait_for(in_flight=1)
    replies += [handle.infer.remote(rows(value)) for value in range(1, 34)]
    wait_for(queued=33)
    replies.pop().cancel()
    wait_for(queued=32, cancelled=1)
    handle.release.remote().result()
    for value, reply in enumerate(replies):
        assert_doubled(reply.result(), rows(value))
    assert handle.statistics.remote().result().batch_sizes[32] >= 1


def test_nothing_listens_or_connects_beyond_loopback(handle):
    assert_only_loopback()


def assert_only_loopback():
    addresses = set()
    for process in (psutil.Process(), *processes()):
        with suppress(psutil.NoSuchProcess):
            assert not any(part.endswith("dashboard.py") for part in process.cmdline())
            for connection in process.net_connections():
                addresses |= {end.ip for end in (connection.laddr, connection.raddr) if end}
    assert "127.0.0.1" in addresses
    plain = [ipaddress.ip_address(address.removeprefix("::ffff:")) for address in addresses]
    assert [address for address in plain if not address.is_loopback] == []


def test_a_replica_whose_pool_breaks_is_replaced(handle):
    first = handle.process.remote().result()
    handle.crash.remote().result()
    with pytest.raises(AsyncTRTError, match="broken"):
        handle.infer.remote(rows(1)).result()
    psutil.Process(first).wait()
    assert_doubled(handle.infer.remote(rows(1)).result(), rows(1))


def test_a_replica_closes_its_pool():
    async def live_and_die():
        kind = PoolDeployment.func_or_class
        replica = kind.__new__(kind)
        await replica.__init__(D, device="cpu")
        await replica.check_health()
        await replica.__del__()
        await replica.check_health()

    with pytest.raises(AsyncTRTError, match="the pool is closed"):
        asyncio.run(live_and_die())


# Ray Data


def test_a_worker_is_killed_midway_and_no_row_is_lost_or_doubled(port, tmp_path):
    x = rows(0, 2000)
    dataset = ray.data.from_numpy(np.split(x, 10)).map_batches(
        DoomedStage,
        fn_constructor_args=[tmp_path, D],
        fn_constructor_kwargs={"device": "cpu", "columns": {"x": "data"}},
        batch_size=50,
        compute=ray.data.ActorPoolStrategy(size=2),
    )
    found = sorted(dataset.take_all(), key=lambda row: row["data"][0])
    np.testing.assert_array_equal([row["data"] for row in found], x)
    np.testing.assert_array_equal([row["y"] for row in found], 2 * x + 1)
    killed = int((tmp_path / "killed").read_text())
    assert not psutil.pid_exists(killed) or psutil.Process(killed).status() == "zombie"


def test_the_docs(port, tmp_path, monkeypatch):
    """The page's blocks are not marked `python`, or test_docs.py would start a Ray of its own."""
    (tmp_path / "model.onnx").write_bytes(D)
    printed = []
    for code in re.findall(r"```py\n(.*?)```", PAGE.read_text(), re.DOTALL):
        local = code.replace("model.onnx", str(tmp_path / "model.onnx")).replace("8000", str(port))
        exec(local, {"__name__": "snippet", "print": lambda value: printed.append(str(value))})
    assert printed == re.findall(r"print\(.*\)  # (.*)", PAGE.read_text()) != []


# The stage by itself


def stage(model=D, **options):
    return PoolStage(model, device="cpu", max_batch=8, **options)


def test_columns_and_outputs_are_chosen():
    batch = {"id": np.arange(20), "pixels": rows(1, 20), "x": np.arange(20)}
    columns = {"x": "pixels"}
    everything = stage(models.THREE, columns=columns)(batch)
    assert list(everything) == [*batch, "negative", "doubled", "twice"]
    chosen = stage(models.THREE, columns=columns, keep="id", outputs=["negative"])(batch)
    assert list(chosen) == ["id", "negative"]
    np.testing.assert_array_equal(chosen["negative"], -rows(1, 20))
    assert stage()({"x": rows(1, 0)})["y"].size == 0


def test_rows_of_several_shapes():
    x = np.fromiter((rows(n, 1, 2 + n % 3)[0] for n in range(20)), object)
    y = stage(models.double("n, w"), shapes={"x": ((1, 1), (8, 4))})({"x": x})["y"]
    assert [row.tolist() for row in y] == [(2 * row + 1).tolist() for row in x]


def test_a_state_with_its_rows_on_another_axis_and_a_shared_input():
    given = [models.step_inputs(number) for number in range(5)]
    batch = {"x": np.concatenate([g["x"] for g in given])}
    batch["state"] = np.stack([g["state"][:, 0] for g in given])
    after = stage(models.recurrent_step())(batch)["after"]
    alone = models.alone(models.recurrent_step(), given)
    np.testing.assert_allclose(after, [found["after"][:, 0] for found in alone], atol=1e-6)
    scaled = models.model("(float[n, 4] x, float k) => (float[n, 4] y)", "y = Mul(x, k)")
    y = stage(scaled)({"x": rows(0, 3), "k": np.float32([2, 3, 2])})["y"]
    np.testing.assert_array_equal(y, rows(0, 3) * [[2], [3], [2]])


def test_a_rows_answer_does_not_depend_on_its_batch():
    y = stage(models.SOFTMAX_OVER_ROWS)({"x": rows(0, 20)})["y"]
    np.testing.assert_array_equal(y, np.ones((20, 1, 4)))
    y = PoolStage(models.double("1, 4"), device="cpu", batching=False)({"x": rows(0, 20)})["y"]
    np.testing.assert_array_equal(y, 2 * rows(0, 20) + 1)


@pytest.mark.parametrize(
    ("options", "batch", "message"),
    [
        ({}, {"image": rows(1)}, r"no column 'x'; the columns are \['image'\]"),
        ({"keep": ["id"]}, {"x": rows(1)}, "no column 'id'"),
        ({}, {"x": rows(1), "y": rows(1)}, "would replace the column"),
        ({}, [rows(1)], "batch_format='numpy'"),
        ({"columns": {"z": "x"}}, {}, "no input 'z'"),
        ({"columns": ["x"]}, {}, "columns must map"),
        ({"outputs": ["z"]}, {}, "no output 'z'"),
        ({"keep": 3}, {}, "keep must be"),
    ],
)
def test_mistakes(options, batch, message):
    with pytest.raises(InputError, match=message):
        stage(**options)(batch)

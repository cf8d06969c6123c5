"""The cache of engines and of compiled kernels."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest

from asynctrt import DeviceError, InputError, open_pool
from asynctrt.cache import Cache, entry_name
from asynctrt.cuda import device
from asynctrt.options import Options
from tests import models
from tests.models import D, rows
from tests.simulated.test_faults import warnings_in
from tests.simulation import tensorrt as simulation
from tests.simulation.install import RTX

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ASYNCTRT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "v1"


async def answer(model=D, **options):
    async with open_pool(model, **{"max_batch": 2, "streams": 1} | options) as pool:
        return (await pool.infer(rows(0)))["y"][0, 1]


def builds(simulated):
    return simulated.calls.count("build_serialized_network")


async def test_a_second_open_builds_nothing_and_is_the_same_pool(simulated, folder):
    found = []
    for _ in range(2):
        async with open_pool(models.RESHAPE, shapes=models.RESHAPE_RANGE) as pool:
            found.append((dict(pool.inputs), str(pool)))
    assert found[0] == found[1]
    assert builds(simulated) == 1
    assert folder.stat().st_mode & 0o777 == 0o700


@RTX
async def test_kernels_are_saved_before_they_are_unloaded(simulated, folder):
    await answer()
    simulation.state.events.clear()
    await answer()
    assert (simulation.state.events, simulation.state.emptied) == ([], [2, 2])


async def test_whatever_changes_the_engine_changes_the_key(simulated, folder, monkeypatch):
    changes = [
        {},
        {"max_batch": 3},
        {"shapes": {"x": ((1, 4), (1, 4), (2, 4))}},
        {"profiles": [{"x": ((1, 4), (1, 4))}, {}]},
        {"precision": "fp16"},
        {"refittable": True},
        {"workspace": "1 MiB"},
        {"after": {"y": D}},
    ]
    for options in changes * 2:
        assert await answer(**options) == (7 if "after" in options else 3)
    assert await answer(streams=2, graphs=False, batching=False) == 3
    assert builds(simulated) == len(changes)
    assert ("workspace", 1 << 20) in simulation.state.events

    monkeypatch.setattr(device.opened[0], "name", "Another GPU")
    await answer()
    monkeypatch.setattr(simulation, "__version__", "10.16.1.5")
    await answer()
    for override in "010":
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
        await answer()
    assert builds(simulated) == len(changes) + 4


async def test_a_file_replaced_under_the_same_name_gives_the_new_answer(
    simulated, folder, tmp_path
):
    for factor in (3, 5, 3):
        path = models.save_with_external_weights(tmp_path, factor)
        for file in (path, tmp_path / "weights.bin"):
            os.utime(file, (0, 0))
        assert await answer(path) == factor
    assert builds(simulated) == 2
    path.write_bytes(D)
    assert await answer(path) == 3
    assert builds(simulated) == 3


async def test_without_onnx_the_extra_is_named(simulated, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(DeviceError, match=r"needs onnx .*asynctrt\[cpu\]"):
        await answer()


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[: len(b) // 2],
        lambda b: b"",
        lambda b: b[:-9] + b"x" + b[-8:],
        lambda b: b + b"x",
    ],
    ids=["cut short", "empty", "a changed byte", "extended"],
)
@RTX
async def test_a_damaged_entry_is_rebuilt(simulated, folder, damage, caplog):
    await answer()
    for path in (*folder.glob("*.engine"), *folder.glob("*.runtime")):
        path.write_bytes(damage(path.read_bytes()))
    assert [await answer(), await answer(), builds(simulated)] == [3, 3, 2]
    assert ["damaged" in warning for warning in warnings_in(caplog)] == [True, True]


async def test_an_entry_that_tensorrt_refuses_is_rebuilt(simulated, folder):
    await answer()
    (path,) = folder.glob("*.engine")
    cache = Cache(folder.parent, 1 << 30)
    cache.write(path.name, cache.read(path.name)[0], b"ftrt and no more")
    assert [await answer(), await answer(), builds(simulated)] == [3, 3, 2]


async def test_workers_that_start_together_build_once(simulated, folder):
    assert await asyncio.gather(*(answer() for _ in range(8))) == [3] * 8
    assert builds(simulated) == 1


WORKER = """
import asyncio, os, sys, time
from tests.simulation import install, tensorrt
from tests.simulated.test_cache import answer

def build_step():
    print("built", flush=True)
    os._exit(9) if sys.argv[1:] else time.sleep(0.2)

with install.simulate():
    tensorrt.state.on_build_step = build_step
    print(asyncio.run(answer()))
"""


async def test_so_do_processes_even_after_one_died_while_building(folder):
    def start(*arguments):
        command = [sys.executable, "-c", WORKER, *arguments]
        root = Path(__file__).parents[2]
        return subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True)

    assert start("die").communicate()[0] == "built\n"
    outputs = sorted(worker.communicate()[0] for worker in [start() for _ in range(8)])
    assert outputs == ["3.0\n"] * 7 + ["built\n" * 3 + "3.0\n"]


@RTX
async def test_compiled_kernels_are_kept_for_engines_too(simulated, folder):
    engine = simulation.serialize(models.double("n, w"), {"x": ((1, 1), (2, 2), (2, 8))})
    await answer(engine)
    assert simulation.state.events
    simulation.state.events.clear()
    await answer(engine)
    assert simulation.state.events == []


@RTX
async def test_kernels_that_were_compiled_for_one_row_never_serve_more(simulated, folder):
    engine = models.engine(D, max_batch=4)
    assert await answer(engine, max_batch=1) == 3
    async with open_pool(engine, cache=folder.parent) as pool:
        assert pool.batching
        assert (await pool.infer(rows(1, 4)))["y"].tolist() == (2 * rows(1, 4) + 1).tolist()


@RTX
async def test_a_pool_that_never_pads_keeps_its_kernels_apart(simulated, folder):
    engine = models.engine(D, max_batch=4)
    assert await answer(engine) == await answer(engine, buckets=False) == 3
    assert len(list(folder.glob("*.runtime"))) == 2


async def test_standard_tensorrts_timings_are_shared_by_all_builds(simulated, folder):
    for rows_ in (2, 3, 4):
        await answer(max_batch=rows_)
    assert simulation.state.events == [("timings", b"+" * count) for count in range(3)]


async def test_the_least_recently_used_go_and_nothing_else(tmp_path):
    cache, names = Cache(tmp_path, 3700), [entry_name("engine", n) for n in range(5)]
    (tmp_path / "v1").mkdir()
    mine, stale, fresh = (
        tmp_path / "v1" / name for name in ("mine.engine", *(f"{n}.ab.part" for n in names[:2]))
    )
    for path in (mine, stale, fresh):
        path.write_bytes(bytes(9000))
    os.utime(stale, (0, 0))
    for age, name in enumerate(names[:3]):
        cache.write(name, {}, bytes(1000))
        os.utime(tmp_path / "v1" / name, (age, age))
    assert cache.read(names[0]) == ({}, bytes(1000))
    cache.write(names[3], {}, bytes(1000))
    cache.write(names[4], {}, bytes(4000))
    assert [cache.read(name) is not None for name in names] == [True, False, True, True, False]
    assert [path.exists() for path in (mine, stale, fresh)] == [True, False, True]


async def test_an_entry_of_format_1_is_read(tmp_path):
    name = f"{'0' * 64}.engine"
    (tmp_path / "v1").mkdir()
    (tmp_path / "v1" / name).write_bytes(
        b"asynctrt cache 1\n6acaaf3d2f8ad19f6e29e620aab682680f9517dbbede010b21aa317762b3ca4d\n"
        + b'{"name": "%s", "notes": {"a": 1}}\nplan' % name.encode()
    )
    assert Cache(tmp_path, 1000).read(name) == ({"a": 1}, b"plan")


async def test_a_cache_that_cannot_be_used_costs_one_warning(simulated, tmp_path, caplog):
    (tmp_path / "file").touch()
    assert await answer(cache=tmp_path / "file") == 3
    assert "ASYNCTRT_CACHE" in warnings_in(caplog)[0]


async def test_where_the_cache_is(simulated, folder, tmp_path, monkeypatch):
    await answer(cache=False)
    assert not folder.exists()
    assert Options.of(cache=tmp_path).cache.root == tmp_path
    monkeypatch.setenv("ASYNCTRT_CACHE", "OFF")
    assert Options.of().cache is None
    monkeypatch.delenv("ASYNCTRT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert Options.of().cache.root == tmp_path / "asynctrt"
    monkeypatch.setenv("ASYNCTRT_CACHE_LIMIT", "a lot")
    with pytest.raises(InputError, match="ASYNCTRT_CACHE_LIMIT"):
        await answer()

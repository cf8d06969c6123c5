"""Other people's files: metadata, damage and embedded code; and building one."""

import asyncio
import json
import signal
import threading

import onnx
import pytest

from asynctrt import InputError, ModelError, build, open_pool
from tests import models
from tests.models import D, rows
from tests.pool.checks import assert_doubled, until
from tests.simulated.test_choice import assert_refused
from tests.simulation import tensorrt as simulation

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

RANGE = {"x": ((1, 4), (2, 4), (2, 4))}
NAMES = {"names": {"0": "café", "1": "\x1b[2J[bold]"}, "stride": 32}


def with_header(plan, text, length=None):
    return (len(text) if length is None else length).to_bytes(4, "little") + text + plan


@pytest.mark.parametrize("size", [100, 0x108])  # The second begins with the same byte as ONNX.
async def test_an_ultralytics_engine_loads_and_shows_its_metadata(simulated, tmp_path, size):
    content = with_header(simulation.serialize(D, RANGE), json.dumps(NAMES).encode().ljust(size))
    (tmp_path / "yolo.engine").write_bytes(content)
    for model in (content, tmp_path / "yolo.engine"):
        async with open_pool(model) as pool:
            assert pool.metadata == NAMES
            assert_doubled(await pool.infer(rows(1)), rows(1))
    assert "'stride'  32" in str(pool)
    assert "\x1b" not in str(pool)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
async def test_onnx_metadata_shows_too(simulated, device):
    model = onnx.load_from_string(D)
    onnx.helper.set_model_props(model, {"author": "me"})
    async with open_pool(model.SerializeToString(), device=device) as pool:
        assert pool.metadata == {"author": "me"}


async def test_a_bad_file_is_named_for_what_it_is(simulated):
    plan = simulation.serialize(D, RANGE)
    for model, message in (
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (plan[: len(plan) // 2], f"truncated: it has {len(plan) // 2} of its {len(plan)} bytes"),
        (plan[:9], "truncated"),
        (simulation.serialize(D, RANGE, version="10.3.0"), r"built by TensorRT version 10\.3\.0"),
        (simulation.serialize(D, RANGE, plugins=["Mine"]), "plugin that is missing.*plugins="),
        (simulation.serialize(D, RANGE, has_code=True), "code of its own.*allow_engine_code"),
        (with_header(plan, b"{}", 1 << 31), "length is impossible"),
        (with_header(plan, b'{"a": 1}', 5), "no engine follows"),
        (with_header(plan, b'{"a": }'), "not JSON"),
        (D[:60], "cannot parse"),
        (models.rowwise("h = Neg(x) [mine] y = Unheard(h)"), "node 1 'mine', operator Unheard"),
    ):
        await assert_refused(ModelError, message, model)


async def test_stock_plugins_are_there_and_embedded_code_runs_on_request(simulated):
    plan = simulation.serialize(D, RANGE, plugins=["stock"], has_code=True)
    async with open_pool(plan, allow_engine_code=True) as pool:
        assert_doubled(await pool.infer(rows(1)), rows(1))


async def test_build_writes_what_a_pool_opens(simulated, tmp_path, capsys):
    plan = await asyncio.to_thread(build, D, tmp_path / "d.engine", max_batch=5)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [plan]
    assert capsys.readouterr() == (
        "",
        "Reading the graph\nRunning ONNX Runtime\nBuilding the engine\n",
    )
    async with open_pool(plan) as pool:
        assert pool.max_batch == 5


async def test_build_checks_its_arguments_first(simulated, tmp_path):
    (model := tmp_path / "d.onnx").write_bytes(D)
    for output, options, message in (
        (model, {}, "the model itself"),
        (tmp_path, {}, "not a regular file"),
        (tmp_path / "a" / "b", {}, "folder does not exist"),
        (None, {"device": "cpu"}, "runs on a GPU"),
        (None, {"precision": "int8"}, "'fp16'"),
        (None, {"profiles": RANGE}, "a list of"),
        (None, {"profiles": [RANGE], "shapes": RANGE}, "not both"),
    ):
        with pytest.raises(InputError, match=message):
            build(model, output, **options)
    with pytest.raises(ModelError, match="engine already"):
        build(simulation.serialize(D))
    assert simulated.calls == []


def test_ctrl_c_stops_a_build_and_keeps_the_old_file(
    simulated, tmp_path, anyio_backend, monkeypatch
):
    stops, steps = [], []
    monkeypatch.setattr("asynctrt.runtime.progress.Progress.check", lambda self: stops.append(self))

    def interrupt():
        steps.append(1)
        signal.raise_signal(signal.SIGINT)
        assert stops[0].stop.wait(30)

    simulated.loop_thread, simulation.state.on_build_step = None, interrupt
    (tmp_path / "old").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        build(D, tmp_path / "old")
    for thread in threading.enumerate():  # Ctrl-C may have come while it was being started.
        if "asynctrt-build" in thread.name:
            thread.join()
    assert (steps, [path.read_bytes() for path in tmp_path.iterdir()]) == ([1], [b"old"])


async def test_a_cancelled_open_stops_its_build(simulated):
    steps, proceed = [], threading.Event()
    simulation.state.on_build_step = lambda: (steps.append(1), proceed.wait(30))
    opening = asyncio.create_task(open_pool(D).__aenter__())
    await until(lambda: steps)
    opening.cancel()
    await asyncio.wait([opening])
    proceed.set()
    await until(lambda: not any("asynctrt-open" in t.name for t in threading.enumerate()))
    assert (steps, "deserialize_cuda_engine" in simulated.calls) == ([1], False)

"""What an engine and the cache keep of a graph, and the engines of earlier releases."""

import base64
import itertools
import json
import re
import zlib

import anyio
import numpy as np
import onnx
import pytest

from asynctrt import Buckets, ModelError, open_pool
from asynctrt.planning import study
from tests import models
from tests.models import rows
from tests.pool.checks import answers, assert_as_alone, assert_doubled
from tests.pool.test_any_model import HIDDEN
from tests.pool.test_batch_axes import FREEABLE
from tests.pool.test_padding import MASKED_MEAN, MEAN, RANGE, READS_THE_LAST
from tests.simulation.tensorrt import serialize

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

WIDE = models.double("n, w")


async def built(model, **options):
    return await anyio.to_thread.run_sync(lambda: models.engine(model, 8, **options))


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (models.recurrent_step(), {}),
        (MASKED_MEAN, {"axes": RANGE}),
        (READS_THE_LAST, {"axes": RANGE}),
        (MEAN, {"buckets": Buckets([4, 8], {"x": 0})}),
        (MEAN, {"buckets": Buckets([4, 8], {"x": 0}, exact=False)}),
        (HIDDEN["for huge values"], {}),
        (FREEABLE["flattened"], {}),
    ],
    ids=range(7),
)
async def test_an_engine_opens_as_its_onnx_does(simulated, model, options):
    seen = []
    for source, given in ((model, options), (await built(model, **options), {})):
        async with open_pool(source, max_batch=8, streams=1, **given) as pool:
            seen.append((dict(pool.inputs), dict(pool.outputs), pool.batching, pool.buckets))
    assert seen[0] == seen[1]


async def test_options_narrow_or_replace_what_it_remembers(simulated):
    engine = await built(MASKED_MEAN, axes=RANGE)
    async with open_pool(engine, axes={"length": (1, 20)}, streams=1) as pool:
        assert "[16, 20]" in pool.buckets.reason
    async with open_pool(engine, buckets=Buckets([7, 9], {"*": 0}), streams=1) as pool:
        assert "[7, 9]; the graph shows" in pool.buckets.reason
    async with open_pool(engine, buckets=False, streams=1) as pool:
        assert not pool.buckets
    with pytest.raises(ModelError, match="rebuild it"):
        async with open_pool(engine, batch_axes={"x": 1}):
            pass


async def test_findings_of_a_later_version_stop_batching(simulated):
    name = "asynctrt findings " + base64.b85encode(zlib.compress(b'{"version": 4}')).decode()
    engine = serialize(models.D, {"x": ((1, 4), (8, 4), (8, 4))}, name=name)
    async with open_pool(engine) as pool:
        assert re.search("version 4.*upgrade", pool.batching.reason)
        assert_doubled(await pool.infer(rows(1)), rows(1))


async def test_metadata_that_has_no_room_is_left_out(simulated):
    model = onnx.load_from_string(HIDDEN["for huge values"])
    onnx.helper.set_model_props(model, {"noise": np.random.default_rng(0).bytes(9000).hex()})
    async with open_pool(await built(model.SerializeToString())) as pool:
        assert (dict(pool.metadata), bool(pool.batching)) == ({}, False)


async def test_an_engine_with_no_findings_merges_on_the_users_word(simulated):
    model, given = models.recurrent_step(), [models.step_inputs(n) for n in range(4)]
    ranges = {"x": ((1, 4), (8, 4), (8, 4)), "state": ((2, 1, 4), (2, 8, 4), (2, 8, 4))}
    async with open_pool(serialize(model, ranges), streams=1) as pool:
        assert re.match("off: .*not at hand.*batching=True", str(pool.batching))
    async with open_pool(serialize(model, ranges), batching=True, streams=1) as pool:
        await assert_as_alone(model, given, await answers(pool, given))
    async with open_pool(serialize(WIDE, {"x": ((1, 1), (8, 8), (8, 8))})) as pool:
        assert "graph is not at hand" in pool.buckets.reason
        assert_doubled(await pool.infer(rows(1, 3, 5)), rows(1, 3, 5))


PADDING = json.loads("""{"axes": [[[["x", 1]], []]], "values": {"x": 0}, "asked": false,
    "exact": true, "trim": null, "proven": true, "masks": [], "objection": "", "shortest": 1}""")


def as_de5306d_built(**changed):
    written = json.loads("""{"version": 1, "batch_axes": {"x": 0, "y": 0}, "mixing": "",
        "proven": true, "gap": "", "most_rows": null, "declared": {}, "defaults": {},
        "axis_names": {"x": ["n", "w"]}, "ties": [[["x", 0]], [["x", 1]]], "metadata": {"a": "b"},
        "halved": false, "edits": {"unzips": false, "optional": [], "ranks": {}, "freed": {},
        "repairs": [], "untied": []}}""")
    packed = zlib.compress(json.dumps(written | {"padding": PADDING} | changed).encode())
    name = "asynctrt findings " + base64.b85encode(packed).decode()
    return serialize(WIDE, {"x": ((1, 1), (8, 20), (8, 20))}, name=name)


async def test_an_engine_that_de5306d_built_opens(simulated):
    for options in ({}, {"batching": True, "buckets": Buckets([16, 20], {"x": 0})}):
        async with open_pool(as_de5306d_built(), **options) as pool:
            assert (bool(pool.batching), bool(pool.buckets)) == (bool(options),) * 2
            assert dict(pool.metadata) == {"a": "b"}
            assert_doubled(await pool.infer(rows(1, 3, 5)), rows(1, 3, 5))


@pytest.mark.parametrize(
    ("stored", "batches", "pads"),
    [
        ({"mixing": "rows mix", "proven": False}, "off: rows mix", "off: an earlier"),
        ({"gap": "a gap", "proven": False}, "off: a gap; pass", "off: an earlier"),
        ({"padding": PADDING | {"objection": "padding changes y"}}, "off: an", "off: padding"),
        ({"padding": PADDING | {"objection": "top_k could choose the padding"}}, "off", "off: top"),
    ],
    ids=["mixed", "unknown", "changed", "ranked"],
)
async def test_only_what_it_refuted_still_counts(simulated, stored, batches, pads):
    async with open_pool(as_de5306d_built(**stored)) as pool:
        assert (str(pool.batching)[: len(batches)], str(pool.buckets)[: len(pads)]) == (
            batches,
            pads,
        )


async def test_an_engine_that_5257b89_built_has_no_name_and_opens(simulated):
    async with open_pool(serialize(models.D, {"x": ((1, 4), (32, 4), (32, 4))})) as pool:
        assert (pool.max_batch, dict(pool.metadata)) == (32, {})
        assert_doubled(await pool.infer(rows(1, 30)), rows(1, 30))


async def test_a_tuned_and_an_untuned_engine_are_cached_apart(simulated, tmp_path):
    for options, expected in (({"batching": False}, 32), ({}, 128), ({}, 128)):
        async with open_pool(models.D, cache=tmp_path, **options) as pool:
            assert pool.max_batch == expected
    assert simulated.calls.count("build_serialized_network") == 2


async def test_a_large_graph_is_studied_once_for_each_set_of_options(tmp_path, monkeypatch):
    names = ["x", *(f"h{n}" for n in range(99)), "y"]
    model = models.rowwise(" ".join(f"{b} = Neg({a})" for a, b in itertools.pairwise(names)))
    studies, run = [], study.study
    monkeypatch.setattr(study, "study", lambda *given: studies.append(1) or run(*given))
    for max_batch in (4, 8, 4, 8):
        async with open_pool(model, device="cpu", max_batch=max_batch, cache=tmp_path) as pool:
            assert "the graph keeps" in pool.batching.reason
    assert len(studies) == 2

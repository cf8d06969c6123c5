"""State that grows."""

import anyio
import numpy as np
import onnx
import pytest

from asynctrt import Buckets, InputError, ModelError, RequestCancelledError, State
from tests import models
from tests.foreign import off_the_loop
from tests.pool.checks import assert_close
from tests.sequences.conftest import EACH_BACKEND, ON_THE_CPU, ONE_LOOP
from tests.sequences.models import CACHE, DECODER, Decoding, Sent, session, together

pytestmark = [pytest.mark.anyio, ONE_LOOP]

AXES = {"length": (1, 20), "past": (0, 64)}
CLOSE = {"rtol": 2e-2, "atol": 2e-2}  # TensorRT multiplies in TF32.


def steps_of(number):
    """A prompt, and then tokens one at a time, with a few more at once in between."""
    ids = np.random.default_rng(number).integers(50, size=50).tolist()
    prompt = 1 + 3 * number
    return [ids[:prompt], *([n] for n in ids[20:23]), ids[23:38], *([n] for n in ids[40:42])]


async def assert_decodes(pool, numbers):
    async def run(number):
        async with pool.sequence() as sequence:
            found = [await sequence.infer(np.int64([ids])) for ids in steps_of(number)]
            return found, await sequence.state()

    results, runtime = await together(run, numbers), off_the_loop(session, DECODER)
    close = {"rtol": 1e-4, "atol": 1e-4} if pool.device == "cpu" else CLOSE
    for number, (found, state) in zip(numbers, results, strict=True):
        alone = Decoding(runtime)
        for ids, outputs in zip(steps_of(number), found, strict=True):
            assert list(outputs) == ["logits"]
            assert_close(outputs["logits"], alone.step(ids), **close)
        for name, cache in alone.cache.items():
            assert_close(state[name], cache, **close)


async def test_caches_of_different_lengths_share_launches(open_pool):
    async with open_pool(DECODER, state=CACHE, axes=AXES, streams=1) as pool:
        assert "state is padded to [32, 64], and steps to [1, 16, 20]" in pool.buckets.reason
        await assert_decodes(pool, range(7))
        now = pool.statistics()
        assert now.batches <= now.answered / 2
        assert now.graph_batches or not pool.graphs


@EACH_BACKEND
async def test_with_no_padding_only_equal_lengths_merge(open_pool):
    async with open_pool(DECODER, state=CACHE, axes=AXES, streams=1, buckets=False) as pool:
        await assert_decodes(pool, [1, 1, 2])
        assert max(pool.statistics().batch_sizes) == 2


@EACH_BACKEND
async def test_a_pool_that_merges_nothing_still_pads(open_pool):
    async with open_pool(DECODER, state=CACHE, axes=AXES, streams=1, max_batch=1) as pool:
        assert (bool(pool.batching), bool(pool.buckets)) == (False, True)
        await assert_decodes(pool, [0, 2])


def memory(mask="kept = Mul(present, wide)", layout="n, 2, past", grown="Identity(joined)"):
    """It appends each step, and sums what it has, weighted by position. It is exact."""
    axes = layout.split(", ")
    order = [["n", "2", "past"].index(axis) for axis in axes]
    back = [axes.index(axis) for axis in ("n", "2", "past")]
    return models.model(
        f"(float[n, length] x, float[n, total] mask, int32[n, length] at, float[{layout}] past) "
        f"=> (float[n, 2] y, float[{layout.replace('past', 'all')}] after)",
        "places = CastLike(at, x) twice = Add(x, places) a = Unsqueeze(x, one) "
        f"b = Unsqueeze(twice, one) new = Concat<axis = 1>(a, b) "
        f"old = Transpose<perm = {back}>(past) "
        f"present = Concat<axis = 2>(old, new) wide = Unsqueeze(mask, one) {mask} "
        f"y = ReduceSum<keepdims = 0>(kept, two) joined = Transpose<perm = {order}>(present) "
        f"after = {grown}",
        one=np.int64([1]),
        two=np.int64([2]),
        unit=np.float32(1),
        last=np.int64([-4]),
        end=np.int64([1000]),
    )


REMEMBER = State({"after": "past"}, mask="mask", positions="at")
SHORT = {"length": (1, 4), "past": (0, 8), "total": (1, 12)}


def sums(values):
    return [[sum(values), sum(values) + sum(range(len(values)))]]


async def assert_remembers(pool, positions=False):
    async def run(first):
        values = []
        async with pool.sequence() as sequence:
            for count in (first, 1, 2, 1):
                new = [first + len(values) + n for n in range(count)]
                inputs = {"x": [new]}
                if positions:
                    inputs["at"] = [range(len(values), len(values) + count)]
                values += new
                assert (await sequence.infer(inputs))["y"].tolist() == sums(values)

    assert await together(run, [1, 2, 3, 4]) == [None] * 4


@EACH_BACKEND
@pytest.mark.parametrize("layout", ["n, 2, past", "past, n, 2", "2, past, n"])
async def test_it_may_grow_along_any_axis(open_pool, layout):
    async with open_pool(memory(layout=layout), state=REMEMBER, axes=SHORT, streams=1) as pool:
        assert "and steps to" in pool.buckets.reason
        await assert_remembers(pool)
        assert pool.statistics().batches < 12


@EACH_BACKEND
async def test_a_step_past_the_range_is_refused_and_the_state_stays(open_pool):
    async with open_pool(memory(), state=REMEMBER, axes=SHORT) as pool:
        async with pool.sequence() as s, anyio.create_task_group() as tasks:
            sent = [await Sent.start(tasks, s.infer, [[1] * 4]) for _ in range(5)]
            *answered, refused, skipped = [await call.result() for call in sent]
            assert [outputs["y"].tolist() for outputs in answered] == [
                sums([1] * n) for n in (4, 8, 12)
            ]
            assert type(refused) is InputError
            assert isinstance(skipped, RequestCancelledError | InputError)
            with pytest.raises(InputError, match=r"has length 12, and the most .* is 8"):
                await s.infer([[1]])
            full = await s.state()
            assert full["past"].shape == (1, 2, 12)
        async with pool.sequence(initial={"past": full["past"][..., :7]}) as s:
            with pytest.raises(InputError, match="outside"):
                await s.infer([[1] * 5])
            outputs = await s.infer([[1] * 2], outputs=["y", "after"])
            assert outputs["y"].tolist() == sums([1] * 9)
            assert outputs["after"].tolist() == full["past"][..., :9].tolist()
        with pytest.raises(InputError, match="length 13, but the most is 12"):
            await pool.sequence(initial={"past": np.zeros((1, 2, 13))}).__aenter__()


@ON_THE_CPU
async def test_a_step_is_not_padded_past_the_masks_range(open_pool):
    async with (
        open_pool(memory(), state=REMEMBER, axes=SHORT | {"total": (1, 8)}) as pool,
        pool.sequence() as sequence,
    ):
        for total in (2, 4, 6, 8):
            assert (await sequence.infer([[1, 1]]))["y"].tolist() == sums([1] * total)
        with pytest.raises(InputError, match="has length 8"):
            await sequence.infer([[1]])


@EACH_BACKEND
async def test_a_mask_that_hides_nothing_is_found_out(open_pool, caplog):
    ignored = memory("none = Sub(wide, wide) kept = Add(present, none)")
    async with open_pool(ignored, state=REMEMBER, axes=SHORT) as pool:
        assert "the mask does not hide the padding from output 'y'" in pool.buckets.reason
        assert "only states of one length share a batch" in caplog.text
        await assert_remembers(pool)


@ON_THE_CPU
async def test_positions_that_the_model_counts_for_itself_rule_padding_out(open_pool):
    proto = onnx.load_from_string(DECODER)
    del proto.graph.input[2]
    nodes = [node for node in proto.graph.node if "position_ids" not in node.input]
    (lookup,) = [node for node in proto.graph.node if "position_ids" in node.input]
    place, counted = next((n, node) for n, node in enumerate(nodes) if node.op_type == "Range")
    lookup.input[1] = counted.output[0]
    nodes[place + 1 : place + 1] = [lookup, nodes.pop(1)]
    graph = proto.graph
    graph.CopyFrom(
        onnx.helper.make_graph(nodes, "own", graph.input, graph.output, graph.initializer)
    )
    state = State(CACHE.links, mask=CACHE.mask)
    async with open_pool(proto.SerializeToString(), state=state, axes=AXES) as pool:
        assert "padding the state changes output" in pool.buckets.reason
        await assert_decodes(pool, range(3))


@EACH_BACKEND
async def test_a_window_keeps_the_length_that_the_model_gives_it(open_pool):
    window = models.model(
        "(float[n, 1] x, float[n, past] h) => (float[n, 1] y, float[n, kept] after)",
        "all = Concat<axis = 1>(h, x) y = ReduceSum(all, one) after = Slice(all, last, end, one)",
        one=np.int64([1]),
        last=np.int64([-3]),
        end=np.int64([1000]),
    )
    async with (
        open_pool(window, state=State({"after": "h"}), axes={"past": (0, 3)}) as pool,
        pool.sequence() as sequence,
    ):
        found = [(await sequence.infer([[value]]))["y"].item() for value in range(1, 8)]
        assert found == [1, 3, 6, 10, 14, 18, 22]
        assert (await sequence.state())["h"].tolist() == [[5, 6, 7]]


@ON_THE_CPU
async def test_an_empty_state_below_the_range_is_padded_or_else_refused(open_pool):
    axes = SHORT | {"past": (1, 8)}
    async with open_pool(memory(), state=REMEMBER, axes=axes) as pool:
        await assert_remembers(pool)
    async with (
        open_pool(memory(), state=REMEMBER, axes=axes, buckets=False) as pool,
        pool.sequence() as sequence,
    ):
        with pytest.raises(InputError, match="pass initial="):
            await sequence.infer([[1]])


@ON_THE_CPU
async def test_the_caller_may_give_the_positions(open_pool):
    async with open_pool(memory(), state=State({"after": "past"}, mask="mask"), axes=SHORT) as pool:
        assert pool.buckets
        await assert_remembers(pool, positions=True)


@ON_THE_CPU
@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (memory("shown = Sub(unit, wide) kept = Mul(present, shown)"), {}, "hides .* it is 1"),
        (memory(grown="Slice(joined, last, end, two)"), {}, "gains -4 in a step of 1"),
        (memory(), {"buckets": Buckets([4], {"x": 0})}, "Buckets cannot pad"),
        (memory(), {"axes": SHORT | {"past": (3, 3)}}, "no state has an axis"),
    ],
)
async def test_growth_that_cannot_be_served_is_refused_at_open(open_pool, model, options, message):
    with pytest.raises(ModelError, match=message):
        async with open_pool(model, state=REMEMBER, **{"axes": SHORT} | options):
            pass


async def test_twenty_sequences_begin_at_any_length_and_step_by_one(open_pool):
    model = models.model(
        "(float[n, new] x, float[n, old] past, float[n, all] mask) "
        "=> (float[n, 1] y, float[n, all] present)",
        "present = Concat<axis = 1>(past, x) kept = Mul(present, mask) y = ReduceSum(kept, one)",
        one=np.int64([1]),
    )
    state = State({"present": "past"}, mask="mask")

    async def sums(first):
        async with pool.sequence() as sequence:
            steps = [np.ones((1, length), np.float32) for length in (first, *[1] * 20)]
            return [(await sequence.infer(x))["y"].item() for x in steps]

    axes, firsts = {"new": (1, 8), "old": (0, 56), "all": (1, 64)}, [1 + n % 8 for n in range(20)]
    async with open_pool(model, state=state, axes=axes) as pool:
        assert await together(sums, firsts) == [list(range(n, n + 21)) for n in firsts]

"""Steps that are ONNX, and steps beside the cache, refits, swaps, state and external weights."""

from functools import partial

import anyio
import numpy as np
import onnx
import pytest

import asynctrt
from asynctrt import ModelError, State, steps
from asynctrt.backends import cpu
from asynctrt.graph.passes import composition
from tests import models
from tests.pool.test_any_model import as_in_the_hub_cache
from tests.step_models import BEST, PLUS_ONE, at_opset, negating, step

pytestmark = pytest.mark.anyio

X = np.float32([[0, 3, 1, 2], [7, 4, 6, 5]])
TWICE = step("(float[r, 4] a) => (float[r, 4] b)", "b = Add(a, a)")
TOP_ONE = {"after": {"y": steps.top_k(1)}}


async def answer(pool, inputs=X):
    return {name: array.tolist() for name, array in (await pool.infer(inputs)).items()}


async def test_a_path_bytes_and_a_proto_run_in_order(open_pool, tmp_path):
    await anyio.Path(path := tmp_path / "twice.onnx").write_bytes(TWICE)
    before, after = [path, PLUS_ONE], [onnx.load_from_string(PLUS_ONE), str(path)]
    async with open_pool(models.TRIPLE, before={"x": before}, after={"y": after}) as pool:
        assert pool.inputs["x"].axis_names == ("n", "")
        assert "the graph keeps rows independent" in pool.batching.reason
        assert await answer(pool) == {"y": (((X * 2 + 1) * 3 + 1) * 2).tolist()}


async def test_an_exact_name_wins_over_a_pattern(open_pool):
    after = {"*": steps.top_k(1), "doubled": PLUS_ONE, "twice": []}
    async with open_pool(models.THREE, after=after) as pool:
        assert list(pool.outputs) == ["negative", "negative.indices", "doubled", "twice"]
        found = await answer(pool)
        assert (found["negative.indices"], found["doubled"]) == ([[0], [1]], (2 * X + 1).tolist())


async def test_several_outputs_and_further_inputs(open_pool):
    """Further inputs are the model's own: after the steps before it, and before those after it."""
    mixing = step(
        "(float[r, 4] x, float[r, 4] negative, float[r, 4] doubled)"
        " => (float[r, 4] sum, float[r, 4] negative2)",
        "twice = Add(x, doubled) sum = Add(twice, negative) negative2 = Identity(negative)",
    )
    after = {"negative": mixing, "doubled": TWICE}
    async with open_pool(models.THREE, before={"x": PLUS_ONE}, after=after) as pool:
        found, x = await answer(pool), X + 1
        assert list(found) == ["negative", "negative.negative2", "doubled", "twice"]
        assert (found["negative"], found["doubled"]) == ((2 * x).tolist(), (4 * x).tolist())
        assert found["negative.negative2"] == (-x).tolist()
        assert found["twice"] == np.tile(x, 2).tolist()


async def test_a_step_takes_an_inner_tensor_and_an_earlier_steps_output(open_pool):
    looking_up = step(
        '(float[r, 1] best, int64[r, 1] "y.indices", float[r, 4] twice) => (float[r, 1] found)',
        'found = GatherElements<axis = 1>(twice, "y.indices")',
    )
    async with open_pool(models.D, after={"y": [steps.top_k(1), looking_up]}) as pool:
        assert await answer(pool) == {"y": [[6], [14]], "y.indices": [[1], [0]]}


async def test_a_step_before_shares_what_the_caller_sends(open_pool):
    scaling = step("(float[r, c] a, float[r, c] b) => (float[r, c] z)", "z = Mul(a, b)")
    before = {"a": scaling, "b": step("(float[r, c] p) => (float[r, c] q)", "q = Neg(p)")}
    async with open_pool(models.ADD, before=before, axes={"w": (4, 4)}) as pool:
        assert await answer(pool, {"a": X, "b": X + 1}) == {"y": (X * (X + 1) - X - 1).tolist()}


async def test_a_step_before_changes_the_type_and_shape(open_pool):
    summing = step(
        "(int32[?, parts, 4] a) => (float[?, 4] b)",
        "c = Cast<to = 1>(a) b = ReduceSum<keepdims = 0>(c, axis)",
        axis=np.int64([1]),
    )
    async with open_pool(models.TRIPLE, before={"x": summing}, axes={"parts": (1, 4)}) as pool:
        spec = pool.inputs["x"]
        assert (spec.dtype, spec.axis_names) == (np.int32, ("n", "parts", ""))
        assert await answer(pool, X[None].astype(np.int32)) == {"y": [(3 * X.sum(0)).tolist()]}


async def test_clashing_names_are_kept_apart(open_pool):
    model = models.rowwise(
        '"y.indices" = Mul(x, one) "y as computed_2" = Add("y.indices", one) '
        'y = Identity("y as computed_2")',
        one=np.float32(2),
    )
    same = step("(float[r, 4] y) => (float[r, 4] x)", "x = Add(y, one)", one=np.float32(1))
    async with open_pool(model, before={"x": same}, after={"y": [same, steps.top_k(1)]}) as pool:
        assert await answer(pool) == {"y": [[11], [19]], "y.indices": [[1], [0]]}


async def test_a_step_with_branches(open_pool):
    branch = "%s () => (float[r, 4] %s) { %s = %s(a, two) }"
    branching = step(
        "(float[r, 4] a) => (float[r, 4] b)",
        f"b = If<then_branch = {branch % ('p', 'x', 'x', 'Mul')}, "
        f"else_branch = {branch % ('q', 'y', 'y', 'Add')}>(yes)",
        two=np.float32(5),
        yes=np.True_,
    )
    async with open_pool(models.D, before={"x": branching}, after={"y": branching}) as pool:
        assert await answer(pool) == {"y": ((X * 10 + 1) * 5).tolist()}


@pytest.mark.parametrize("model_rows", ["n", "1"])
async def test_a_step_that_was_exported_for_one_row(open_pool, model_rows):
    folding = step(
        "(float[1, 4] a) => (float[1, 2, 2] b)", "b = Reshape(a, to)", to=np.int64([1, 2, 2])
    )
    async with open_pool(negating(f"{model_rows}, 4"), after={"y": folding}) as pool:
        assert pool.batching
        assert await answer(pool) == {"y": (-X).reshape(2, 2, 2).tolist()}


async def test_a_step_that_mixes_rows_turns_batching_off(open_pool):
    async with open_pool(models.D, after={"y": models.SOFTMAX_OVER_ROWS}) as pool:
        assert not pool.batching
        assert "after y/Softmax" in pool.batching.reason


@pytest.mark.parametrize(("models_opset", "steps_opset"), [(11, 19), (19, 11), (7, 13), (13, 7)])
def test_each_graph_keeps_the_meaning_of_its_own_opset(models_opset, steps_opset):
    """Before opset 13, a softmax spans all the axes from its own on."""
    softmax = models.model(
        "(float[n, 2, 2] x) => (float[n, 2, 2] y)",
        "a = Mul(x, w) y = Softmax<axis = 1>(a)",
        w=np.float32([1, 2]),
    )
    model, last = (at_opset(opset, softmax, oldest_ir=3) for opset in (models_opset, steps_opset))
    (between,) = models.alone(model, [{"x": (x := X.reshape(2, 2, 2))}])
    (wanted,) = models.alone(last, [{"x": between["y"]}])
    with asynctrt.open_blocking(model, device="cpu", after={"y": last}) as pool:
        assert list(pool.inputs) == ["x"]
        np.testing.assert_allclose(pool.infer(x)["y"], wanted["y"], rtol=1e-5)


OLD_RESIZE = step(
    "(float[n, 4] x) => (float[n, 4] y)", "y = Resize(x, by)", 10, by=np.float32([1, 1])
)
UNDECLARED = step("(float[r, 4] a) => (float[r, 4] b)", "b = Add(a, x)")
WIDE = step("(float[r, 5] a) => (float[r, 5] b)", "b = Neg(a)")
MULTIPLYING = step(
    "(float[r, c] a) => (float[r, 3] b)", "b = MatMul(a, w)", w=np.ones((5, 3), np.float32)
)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (models.D, {"after": {"y": WIDE}}, r"takes float32 of shape \(r, 5\).*shape \(n, 4\)"),
        (models.D, {"before": {"x": WIDE}}, r"gives float32 of shape \(r, 5\).*shape \(n, 4\)"),
        (models.D, {"after": {"y": MULTIPLYING}}, r"\(r, c\), and cannot run on .*\(n, 4\)"),
        (models.identity("int32"), {"after": {"y": TWICE}}, "takes float32.*gives int32"),
        (models.D, {"before": {"x": models.THREE}}, "must have one output"),
        (models.D, {"after": {"y": models.ADD}}, r"takes 'b' too.*\['x', 'y'\]"),
        (models.D, {"before": {"x": models.ADD}}, r"takes 'b' too.*\['x'\]"),
        (models.D, {"after": {"y": UNDECLARED}}, "uses 'x', which it lacks"),
        (models.D, {"after": {"y": "absent.onnx"}}, "step 'absent.onnx' cannot be used"),
        (models.D, {"after": {"y": TWICE[:30]}}, "step given as ONNX cannot be used"),
        (models.D, {"after": {"y": OLD_RESIZE}}, "opset 10 cannot be raised to 19"),
        (OLD_RESIZE, {"after": {"y": TWICE}}, "export both with one opset"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_step_that_does_not_fit(model, options, message):
    with pytest.raises(ModelError, match=message):
        asynctrt.open_blocking(model, device="cpu", **options)


async def test_an_input_with_a_default_stays_optional(open_pool):
    model = models.model(
        "(float[n, 4] x, float gain) => (float[n, 4] y)", "y = Mul(x, gain)", gain=np.float32(2)
    )
    async with open_pool(model, before={"*": PLUS_ONE}, **TOP_ONE) as pool:
        assert (await answer(pool, {"x": X}))["y"] == [[8], [16]]
        assert (await answer(pool, {"x": X, "gain": 3}))["y"] == [[12], [24]]


def test_a_classifier_whose_output_is_a_list_of_maps():
    model = onnx.load_from_string(models.rowwise("p = Neg(x)"))
    zipping = {"domain": "ai.onnx.ml", "classlabels_int64s": [5, 6, 7, 8]}
    model.graph.node.append(onnx.helper.make_node("ZipMap", ["p"], ["y"], **zipping))
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    scores = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [])
    entry = onnx.helper.make_map_type_proto(onnx.TensorProto.INT64, scores)
    model.graph.output[0].type.CopyFrom(onnx.helper.make_sequence_type_proto(entry))
    opened = partial(asynctrt.open_blocking, model.SerializeToString(), device="cpu")
    with opened(before={"x": TWICE}) as pool:
        assert pool.infer(X)["y"].tolist() == (-2 * X).tolist()
        assert list(pool.metadata["y.classes"]) == [5, 6, 7, 8]
    with pytest.raises(ModelError, match=r"'y' is not a tensor.*export"):
        opened(**TOP_ONE)


def test_an_engine_has_its_steps_and_takes_no_more(simulated):
    plan = models.engine(models.D, **TOP_ONE)
    with asynctrt.open_blocking(plan) as pool:
        assert pool.infer(X)["y.indices"].tolist() == [[1], [0]]
    with pytest.raises(ModelError, match="is an engine, which is built already; before="):
        asynctrt.open_blocking(plan, **TOP_ONE)


def test_steps_are_a_part_of_the_cache_key(simulated, tmp_path):
    def engines_after(**options):
        with asynctrt.open_blocking(models.D, device="cuda", cache=tmp_path, **options) as pool:
            y = pool.infer(X[:1])["y"][0].tolist()
        return y, len(list(tmp_path.rglob("*.engine")))

    assert engines_after() == engines_after(after={}) == ([1, 7, 3, 5], 1)
    assert engines_after(**TOP_ONE) == engines_after(after={"*": steps.top_k(1)}) == ([7], 2)
    assert engines_after(after={"y": steps.top_k(2)}) == ([7, 5], 3)
    (path := tmp_path / "step.onnx").write_bytes(TWICE)
    assert engines_after(after={"y": path}) == engines_after(after={"y": TWICE})
    path.write_bytes(PLUS_ONE)
    assert engines_after(after={"y": path}) == ([2, 8, 4, 6], 5)


def test_an_open_from_the_cache_does_not_compose_again(tmp_path, monkeypatch):
    def opened(model, **options):
        with asynctrt.open_blocking(model, device="cpu", cache=tmp_path, **options) as pool:
            return pool.infer(X[:1])["y"].tolist()

    def deep(factor):
        """Its weights are large, so its outline is the same whatever the factor."""
        body = " ".join(f"h{n + 1} = Neg(h{n})" for n in range(70))
        w = np.full((4, 5000), factor, np.float32)
        return models.rowwise(f"h0 = Abs(x) {body} y = MatMul(h70, w)", "float[n, 5000]", w=w)

    assert opened(deep(1), **TOP_ONE) == [[6]]
    assert opened(deep(1), after={"y": steps.top_k(2)}) == [[6, 6]]
    assert opened(deep(1), before={"x": TWICE}, **TOP_ONE) == [[12]]
    assert opened(deep(1), before={"x": PLUS_ONE}, **TOP_ONE) == [[10]]
    monkeypatch.delattr(composition, "compose")
    assert opened(deep(2), **TOP_ONE) == [[12]]


@pytest.mark.parametrize("opset", [11, 19])
async def test_large_weights_are_kept_and_can_be_refitted(open_pool, opset):
    w = np.zeros((4, 5000), np.float32)
    w[1, 4321] = 1
    model = at_opset(opset, models.rowwise("y = MatMul(x, w)", "float[n, 5000]", w=w))
    async with open_pool(model, after={"y": BEST}, refittable=True) as pool:
        assert await answer(pool) == {"y": [4321, 4321]}
        await pool.refit({"w": np.roll(w, 1, axis=1)})
        assert await answer(pool) == {"y": [4322, 4322]}


@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}, {"refittable": True}], ids=str)
async def test_external_weights(open_pool, tmp_path, options):
    path = await anyio.to_thread.run_sync(as_in_the_hub_cache, tmp_path)
    after = [at_opset(21, PLUS_ONE), path]
    async with open_pool(path, after={"y": after}, **options) as pool:
        assert await answer(pool) == {"y": ((3 * X + 1) * 3).tolist()}


def test_external_weights_with_an_older_onnx_runtime(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "_FILES_IN_MEMORY", "a_method_that_it_lacks")
    with asynctrt.open_blocking(as_in_the_hub_cache(tmp_path), device="cpu", **TOP_ONE) as pool:
        assert pool.infer(X)["y"].tolist() == [[9], [21]]


async def test_a_swapped_in_model_gets_the_steps_as_they_were_read(open_pool, tmp_path):
    await (path := anyio.Path(tmp_path / "step.onnx")).write_bytes(PLUS_ONE)
    async with open_pool(models.D, before={"x": path}, **TOP_ONE) as pool:
        await path.unlink()
        await pool.swap(models.TRIPLE)
        assert await answer(pool) == {"y": [[12], [24]], "y.indices": [[1], [0]]}
        with pytest.raises(ModelError, match="does not fit before input 'x'"):
            await pool.swap(models.double("n, 5"))
        assert (await answer(pool))["y"] == [[12], [24]]


def test_a_swapped_in_engine_is_taken_as_built(simulated):
    with asynctrt.open_blocking(models.D, device="cuda", max_batch=8, **TOP_ONE) as pool:
        pool.swap(models.engine(models.TRIPLE, **TOP_ONE))
        assert pool.infer(X)["y"].tolist() == [[9], [21]]
        with pytest.raises(ModelError, match=r"outputs are \['y'\], not \['y', 'y.indices'\]"):
            pool.swap(models.engine(models.D))


async def test_state_links_the_composed_tensors(open_pool):
    adding = models.model(
        "(float[n, 4] x, float[n, 4] total) => (float[n, 4] y, float[n, 4] next)",
        "next = Add(total, x) y = Identity(next)",
    )
    after = {"y": steps.top_k(1), "next": TWICE}
    opening = open_pool(adding, state=State({"next": "total"}), after=after)
    async with opening as pool, pool.sequence() as sequence:
        assert await answer(sequence, X[:1]) == {"y": [[3]], "y.indices": [[1]]}
        assert await answer(sequence, X[1:]) == {"y": [[10]], "y.indices": [[1]]}

"""Ranges follow the calls: in few steps, and only to shapes that the model takes."""

import numpy as np
import pytest

from asynctrt import DeviceError, InferenceSession, InputError, ModelError
from asynctrt.planning import shape_check
from asynctrt.pool.stage import MOST_ENGINES
from tests import models
from tests.serving.conftest import GPU
from tests.session import models as own
from tests.session.conftest import Reference, assert_same, numbers

ON_GPUS = pytest.mark.parametrize("device", ["tensorrt", GPU], indirect=True)


def of_widths(*widths):
    return [{"x": numbers(2, width)} for width in widths]


def step(length, past):
    shapes = {"step": length, "cache": past, "mask": past + length}
    return {name: numbers(1, own, seed=own) for name, own in shapes.items()}


def assert_the_ends_run(model, opens):
    """TensorRT would refuse a range whose min, opt or max the model does not take."""
    for shapes in opens:
        for end in range(3):
            assert Reference(model).run(None, {n: numbers(*own[end]) for n, own in shapes.items()})


@ON_GPUS
def test_a_range_doubles(agrees, opens):
    agrees(own.WIDE, of_widths(5, 1, 128, 129, 200, 700, 3, 1024))
    assert opens.ends("x") == [((1, 1), (32, high)) for high in (128, 256, 1024)]


@ON_GPUS
def test_an_image_keeps_to_its_strides(agrees, opens):
    sides = [(96, 160), (32, 32), (288, 64)]
    agrees(own.STRIDED, [{"x": numbers(1, 1, *own)} for own in sides], max_batch=2)
    assert opens.ends("x") == [((1, 1, 32, 32), (2, 1, high, 256)) for high in (128, 512)]
    assert_the_ends_run(own.STRIDED, opens)


@pytest.mark.parametrize("mask", ["total", "past + length"])
@ON_GPUS
def test_a_mask_stays_the_sum_of_a_cache_and_a_step(mask, agrees, opens):
    proto = models.onnx.load_from_string(own.CACHED)
    proto.graph.input[2].type.tensor_type.shape.dim[1].dim_param = mask
    model = proto.SerializeToString()
    agrees(model, [step(5, 0), step(1, 5), step(1, 128), step(1, 129), step(100, 250)])
    assert opens.ends("mask") == [((1, 1), (32, 256)), ((1, 1), (32, 384))]
    assert_the_ends_run(model, opens)


@ON_GPUS
def test_axes_that_must_agree_do_so_without_names(agrees, opens):
    model = models.with_axis_names(models.ADD, None, None)
    agrees(model, [{"a": numbers(2, w), "b": numbers(2, w, seed=1)} for w in (7, 130)])
    assert len(opens) == 2
    assert_the_ends_run(model, opens)


@ON_GPUS
def test_an_axis_that_is_free_only_in_name_stays_put(agrees, opens):
    agrees(own.CHANNELS, [{"x": numbers(1, width, 3)} for width in (5, 100)])
    assert opens.ends("x") == [((1, 1, 3), (32, 128, 3))]


@pytest.mark.parametrize(
    ("model", "widths", "most"),
    [(own.positions(77), range(40, 78), 4), (own.in_groups(14), range(14, 900, 14), 7)],
    ids=["a limit", "an odd stride"],
)
@pytest.mark.parametrize("device", ["tensorrt"], indirect=True)
def test_odd_lengths_still_take_few_steps(model, widths, most, agrees, opens):
    agrees(model, of_widths(*widths))
    assert len(opens) <= most
    assert_the_ends_run(model, opens)


@ON_GPUS
def test_long_rows_make_a_smaller_batch(agrees, opens, tune):
    tune(most_batch_bytes=8 << 10)
    agrees(own.WIDE, [{"x": numbers(40, width)} for width in (100, 200, 4000)])
    assert [high for _, high in opens.ends("x")] == [(8, 128), (4, 256), (2, 4096)]


@ON_GPUS
def test_rows_that_mix_widen_like_a_length(agrees, opens):
    session = agrees(own.RUNNING_SUM, [{"x": numbers(n, 4)} for n in (3, 40, 64, 1, 100)])
    assert [high[0] for _, high in opens.ends("x")] == [32, 64, 128]
    assert not session.pool.batching


def test_a_first_call_of_many_rows_that_mix(agrees):
    agrees(own.RUNNING_SUM, [{"x": numbers(50, 4)}, {"x": numbers(2, 200)}])


def test_rows_beside_a_large_shared_input_are_not_split(agrees):
    model = models.model(
        "(float[n, 200] x, float[200, 200] k) => (float[n, 200] y)", "y = MatMul(x, k)"
    )
    agrees(model, [{"x": numbers(n, 200), "k": numbers(200, 200)} for n in (1, 300)])


def test_inputs_may_differ_in_rows(agrees):
    model = models.model(
        "(float[n, 4] a, float[m, 4] b) => (float[n, m] y)", "y = Gemm<transB = 1>(a, b)"
    )
    agrees(model, [{"a": numbers(n, 4), "b": numbers(m, 4)} for n, m in [(2, 2), (3, 200), (1, 1)]])


def test_an_export_of_one_row_widens_and_merges(agrees):
    assert agrees(models.double("1, w"), [{"x": numbers(1, w)} for w in (3, 300)]).pool.batching


@ON_GPUS
def test_a_shape_tensors_values_have_a_range_too(agrees, opens):
    model = models.model("(float[1, 1] x, int64[2] s) => (float[a, b] y)", "y = Expand(x, s)")
    agrees(model, [{"x": numbers(1, 1), "s": np.int64(s)} for s in [(3, 5), (4, 1), (2, 9)]])
    assert opens.ends("s") == [((1, 1), (4, 8)), ((1, 1), (4, 16))]


@ON_GPUS
def test_a_negative_length_falls_back(agrees):
    feeds = [{"x": numbers(6), "s": np.int64(s)} for s in ([2, 3], [-1, 2], [2, 3])]
    assert [s.device for s in agrees(models.RESHAPE, feeds).pool.stages] == ["cuda:0", "cpu"]
    with pytest.raises(InputError, match=r"'s' is a shape tensor.*cannot be negative"):
        agrees(models.RESHAPE, feeds, fallback=False)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_the_cpu_takes_any_size_with_the_one_model(agrees, opens):
    session = agrees(own.WIDE, of_widths(5, 0, 1, 129, 5000, 100_000))
    assert (session.pool.inputs["x"].max_shape, bool(session.pool.batching)) == ((32, -1), True)
    agrees(own.RUNNING_SUM, [{"x": numbers(n, 4)} for n in (3, 400, 0)])
    agrees(own.STRIDED, [{"x": numbers(1, 1, *sides)} for sides in [(96, 160), (32, 2048)]])
    agrees(models.RESHAPE, [{"x": numbers(6), "s": np.int64(s)} for s in ([2, 3], [-1, 2])])
    assert opens == []


@pytest.mark.parametrize("device", ["tensorrt"], indirect=True)
def test_calls_that_share_no_range_keep_a_few_engines(make, opens):
    model = models.model("(float[48] x, int64[2] s) => (float[a, b] y)", "y = Reshape(x, s)")
    x, shapes = numbers(48), [(rows, 48 // rows) for rows in (2, 3, 4, 6, 8)]
    with make(model) as session:

        def opens_after(*shapes):
            for shape in shapes:
                assert_same(session.run(None, {"x": x, "s": np.int64(shape)}), [x.reshape(shape)])
            return len(opens)

        assert opens_after(*shapes[:MOST_ENGINES], *shapes[:MOST_ENGINES]) == MOST_ENGINES
        assert opens_after(shapes[0], shapes[-1], shapes[0]) == MOST_ENGINES + 1
        assert opens_after(shapes[1]) == MOST_ENGINES + 2  # It was used longest ago.


@pytest.mark.parametrize("options", [{"axes": {"w": (2, 8)}}, {"shapes": {"x": ((1, 2), (4, 8))}}])
def test_the_users_range_opens_at_once_and_never_widens(options, make, opens):
    session = make(own.WIDE, **options)
    assert session.pool.inputs["x"].max_shape[1] == 8
    assert_same(session.run(None, {"x": numbers(50, 8)}), [2 * numbers(50, 8) + 1])
    with pytest.raises(InputError, match=r"shape \(1, 9\) is outside"):
        session.run(None, {"x": numbers(1, 9)})
    assert len(opens) == ("shapes" in options)


def test_max_batch_holds_where_rows_cannot_be_split(make, opens):
    session = make(own.RUNNING_SUM, max_batch=4)
    for _ in range(2):
        with pytest.raises(InputError, match="rows are neither split nor padded"):
            session.run(None, {"x": numbers(5, 4)})
    assert len(opens) <= 1


@ON_GPUS
def test_the_next_session_starts_from_the_last_range(agrees, opens, tmp_path):
    agrees(own.WIDE, of_widths(5, 300), cache=tmp_path)
    engines = sorted(tmp_path.rglob("*.engine"))
    agrees(own.WIDE, of_widths(5, 300), cache=tmp_path)
    assert sorted(tmp_path.rglob("*.engine")) == engines
    agrees(own.WIDE, of_widths(600), cache=tmp_path)
    assert [high[1] for _, high in opens.ends("x")] == [128, 512, 512, 512, 1024]


@ON_GPUS
def test_a_range_that_is_refused_gives_way_to_a_tighter_one(agrees, opens):
    def refuse(shapes):
        if shapes["x"][0][1] < 8 or shapes["x"][2][1] > 40:
            raise ModelError("the builder will not have it")

    opens.before = refuse
    session = agrees(own.WIDE, of_widths(20, 30))
    assert opens.ends("x")[-1] == ((1, 16), (32, 32))
    assert session.pool.batching


def test_a_memory_limit_holds_on_the_cpu():
    with InferenceSession(own.WIDE, device="cpu", memory_limit="64 KiB") as session:
        assert_same(session.run(None, {"x": numbers(9, 1000)}), [2 * numbers(9, 1000) + 1])
        assert max(session.pool.statistics().batch_sizes) == 8
        with pytest.raises(InputError, match="do not fit in memory_limit"):
            session.run(None, {"x": numbers(1, 10_000)})


@ON_GPUS
@pytest.mark.parametrize("kind", [ModelError, DeviceError])
def test_a_call_that_no_range_opens_for_harms_no_other(kind, agrees, opens):
    def refuse(shapes):
        raise kind("it will not have it")

    session, opens.before = agrees(own.WIDE, of_widths(5), fallback=False), refuse
    with pytest.raises(kind, match="will not have it"):
        session.run(None, *of_widths(500))
    assert_same(session.run(None, {"x": [[1]]}), [np.float32([[3]])])


@ON_GPUS
def test_a_shape_that_the_graph_rejects_builds_nothing(agrees, opens):
    session = agrees(own.STRIDED, [{"x": numbers(1, 1, 64, 64)}], max_batch=2)
    for side in (100, 1000):  # Within the range, and beyond it.
        with pytest.raises(InputError):
            session.run(None, {"x": numbers(1, 1, side, side)})
    assert len(opens) == 1


def test_a_graph_that_cannot_be_read_is_served_all_the_same(agrees, monkeypatch, no_graph):
    def unreadable(*_):
        raise ValueError("unreadable")

    monkeypatch.setattr(shape_check, "Evaluator", unreadable)
    agrees(own.CACHED, [step(5, 3), step(1, 200)])

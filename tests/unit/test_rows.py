"""Compiled or not, rows are copied as numpy would copy them."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asynctrt.admission.fast_path import FastPath
from asynctrt.admission.layouts import Layout
from asynctrt.admission.state import IS_COMPILED, RequestState
from asynctrt.admission.table import RequestTable
from asynctrt.execution import rows
from asynctrt.execution.sequences.position import pages_of
from asynctrt.model.buckets import Padding
from asynctrt.signature import Axes

DTYPES = st.sampled_from([np.uint8, np.int64, np.float32, np.bool_, ml_dtypes.bfloat16])
SHAPES = st.lists(st.integers(0, 3), min_size=2, max_size=4).map(tuple)
LENGTHS = st.lists(st.integers(1, 4), min_size=1, max_size=5)


def filled(shape, dtype, seed=0, *, strided=False):
    array = np.random.default_rng(seed).integers(0, 100, (*shape, 2)).astype(dtype)[..., 0]
    return array if strided else array.copy()


def request(kept=None):
    return RequestState([], Layout((), 1, 8, False, kept and Padding([], [], {"y": kept})))


@given(SHAPES, DTYPES, st.integers(0, 1), LENGTHS, st.booleans())
def test_rows_are_joined_on_any_axis(shape, dtype, axis, counts, strided):
    shapes = [Axes(axis).with_rows(shape, count) for count in counts]
    sources = [filled(s, dtype, n, strided=strided and n % 2) for n, s in enumerate(shapes)]
    expected = np.concatenate(sources, axis)
    rows.join(target := np.ones(expected.shape, dtype), sources, axis)
    assert target.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    "other", [np.ones((1, 5), "f4"), np.ones((1, 3), "f4"), np.ones((1, 4), "i4")]
)
def test_a_source_that_changed_since_its_check_is_refused(other):
    buffer = np.zeros((3, 4), "f4")
    with pytest.raises((TypeError, ValueError)):
        rows.join(buffer[:2], [np.ones((1, 4), "f4"), other], 0)
    assert not buffer[2].any()


@pytest.mark.parametrize("size", [1, 4095, 4096, 4097, 4096 + 63, (1 << 18) + 5])
@pytest.mark.parametrize("start", [0, 1, 16, 63])
def test_a_streamed_copy_fills_its_target_and_no_more(size, start):
    sources = [filled((size + n,), np.uint8, n)[n:] + 1 for n in range(3)]
    buffer = np.zeros(3 * size + 128, np.uint8)
    rows.join(buffer[start : start + 3 * size], sources, 0, True)
    assert np.array_equal(buffer, np.pad(np.concatenate(sources), (start, 128 - start)))


def test_a_long_copy_is_whole():
    sources = [filled((1, 1 << 17), np.float32, seed) for seed in range(3)]
    rows.join(target := np.zeros((3, 1 << 17), np.float32), sources, 0)
    rows.hand_out(requests := [request() for _ in sources], "y", Axes(0), target, True)
    for own, source in zip(requests, sources, strict=True):
        assert np.array_equal(own.outputs["y"], source)


@given(SHAPES, DTYPES, LENGTHS, st.booleans())
def test_short_rows_are_padded(shape, dtype, lengths, strided):
    sources = [filled((1, n, *shape[2:]), dtype, n, strided=strided) for n in lengths]
    expected = np.ones((len(lengths), 4, *shape[2:]), dtype)
    for own, source in zip(expected, sources, strict=True):
        own[: source.shape[1]] = source[0]
    rows.join_short(target := np.zeros_like(expected), sources, np.ones((), dtype))
    assert target.tobytes() == expected.tobytes()


@given(SHAPES, DTYPES, st.integers(0, 1), st.integers(0, 4), LENGTHS)
def test_each_request_owns_its_row_less_its_padding(shape, dtype, axis, cut, lengths):
    axes = Axes(axis)
    output = filled(axes.with_rows(shape, len(lengths) + 1), dtype)
    is_cut = cut != axis and cut < output.ndim
    keeps = [(*[slice(None)] * cut, slice(n)) if is_cut and n < 4 else None for n in lengths]
    rows.hand_out(requests := list(map(request, keeps)), "y", axes, output, True)
    for row, (own, kept) in enumerate(zip(requests, keeps, strict=True)):
        found, expected = own.outputs["y"], output[axes.span(row, row + 1)][kept or ...]
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert found.tobytes() == expected.tobytes()
        assert found.base is None
        assert found.flags.writeable


@given(st.lists(st.tuples(SHAPES, SHAPES), max_size=4))
def test_a_request_never_takes_the_layout_of_the_one_before(sent):
    specs = [SimpleNamespace(name=name, dtype=np.dtype("f4")) for name in "ab"]
    usual = FastPath(lambda _: None, None, lambda _: None)
    usual.serve(specs, lambda shapes: Layout(shapes, 1, 8, False, None), None)
    for a, b in sent:
        for shapes in ((a, b), (a, b), (a, (*b, 1)), (b, a)):
            inputs = {name: np.zeros(s, "f4") for name, s in zip("ab", shapes, strict=True)}
            for order in ("ab", "ba", "ba", "ab"):
                found = usual.check({name: inputs[name] for name in order})
                assert found.key == shapes
                assert list(map(id, found.sources)) == [id(inputs["a"]), id(inputs["b"])]
            assert usual.check(inputs | {"b": np.zeros(b, "i4")}) is None
            assert usual.check({"b": inputs["b"], "c": inputs["a"]}) is None


def test_shapes_that_hash_alike_are_told_apart():
    usual = FastPath(lambda _: None, None, lambda _: None)
    specs = [SimpleNamespace(name="x", dtype=np.dtype("u1"))]
    usual.serve(specs, lambda shapes: Layout(shapes, 1, 8, False, None), None)
    for shape in [(1, 0), (5,), (1000003,), (0, 5), (1, 0), (5,)]:
        assert usual.check(np.zeros(shape, "u1")).key == (shape,)


@given(SHAPES, DTYPES, st.integers(0, 1), LENGTHS, st.integers(0, 2))
def test_all_of_a_batchs_inputs_are_joined_at_once(shape, dtype, axis, counts, spare):
    axes = Axes(axis)
    sources = [
        [filled(axes.with_rows(shape, count), dtype, n), filled((count,), "f8", n), np.array(n + 1)]
        for n, count in enumerate(counts)
    ]
    most = sum(counts) + spare
    targets = [np.zeros(axes.with_rows(shape, most), dtype), np.zeros(most), np.array(0)]
    assert rows.join_all(targets, [axis, 0, None], sources) == IS_COMPILED
    if IS_COMPILED:
        for place, own in enumerate((axes, Axes(0))):
            expected = np.concatenate([arrays[place] for arrays in sources], own.batch)
            assert targets[place][own.span(0, sum(counts))].tobytes() == expected.tobytes()
            assert not targets[place][own.span(sum(counts), most)].any()
        assert targets[2] == 1
    buffer = np.zeros(sum(counts))
    assert not rows.join_all([buffer[:-1]], [0], [arrays[1:2] for arrays in sources])
    assert not buffer[-1]


ROW = np.zeros((1, 4), "f4")


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: rows.survey([(None, 0, 1)]),
        lambda: rows.times_of([None]),
        lambda: rows.join(None, [ROW], 0),
        lambda: rows.join_short(ROW.copy(), [None], np.zeros((), "f4")),
        lambda: rows.hand_out([None], "y", Axes(0), ROW, True),
        lambda: rows.hand_out([request()], "y", Axes(0), None, True),
        lambda: pages_of([(request(), 0, 1)]),
        lambda: RequestTable(None).accept(None),
        lambda: RequestTable(None).release([None]),
        lambda: RequestTable(None).fail(None, ValueError()),
    ],
)
def test_none_in_place_of_an_object_raises_as_in_python(mistake):
    with pytest.raises((AttributeError, TypeError)):
        mistake()


def test_a_negative_axis_is_left_to_numpy():
    sources = [filled((2, 2), "f4", seed) for seed in range(2)]
    rows.join(target := np.zeros((2, 4), "f4"), sources, -1)
    assert np.array_equal(target, np.concatenate(sources, 1))


@given(
    st.lists(st.integers(-4, 4), min_size=6, max_size=6),
    st.sampled_from(["i4", "i8", "u1", ">i8"]),
    st.sampled_from([None, 0, 1, 3]),
)
def test_indices_pass_the_quick_look_only_if_they_are_in_range(values, dtype, count):
    array = np.array(values).astype(dtype).reshape(3, 2)
    limits = [SimpleNamespace(narrowest=(0, True, -3, 2))]
    is_right = bool(((array[:count] >= -3) & (array[:count] <= 2)).all())
    is_seen = IS_COMPILED and dtype in ("i4", "i8")
    assert rows.are_in_range(limits, [array], count) == (is_right and is_seen)

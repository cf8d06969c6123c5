"""The decoders give exactly what was sent, or a 4xx."""

import asyncio
import json
import math
import mmap
import tracemalloc

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tritonclient.grpc import service_pb2

from asynctrt.server.arena import Arena
from asynctrt.server.calls import DTYPES, RAW, Answer, Tensor, bytes_of
from asynctrt.server.limits import Allowance, Claim, Limits
from asynctrt.server.protocol import grpc_bodies, grpc_fields, http_bodies
from asynctrt.server.protocol.requests import Forms
from asynctrt.server.refusals import Refusal
from asynctrt.server.regions import Regions
from asynctrt.server.schema import InferRequest

LIMITS = Limits()


def over_http(body, json_length=None):
    claim = Claim(Allowance(LIMITS))
    decoding = http_bodies.decode("m", "", body, json_length, Regions(), LIMITS, claim)
    return asyncio.run(decoding).call


def over_grpc(data):
    message = grpc_bodies.parse_inference(data)
    return grpc_bodies.decode(message, Regions(), LIMITS, Claim(Allowance(LIMITS))).call


def spelled(datatype, shape, data):
    tensor = f'"name": "x", "datatype": "{datatype}", "shape": {shape}, "data": {data}'
    return f'{{"inputs": [{{{tensor}}}]}}'.encode()


def assert_sound_or_refused(decode, *arguments):
    try:
        for tensor in decode(*arguments).inputs:
            assert tensor.datatype == RAW or bytes_of(tensor.array()) == tensor.data
        status = 400
    except Refusal as refusal:
        status = refusal.status
    assert 400 <= status < 500


@st.composite
def damaged(draw, whole):
    data = bytearray(whole)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        pieces = st.sampled_from(
            [b"[", b"]", b'"', b"-", b"null", b"NaN", b"1e999", b"9" * 30, b"\\"]
        )
        data[start : start + draw(st.integers(0, 4))] = draw(pieces | st.binary(max_size=3))
    return bytes(data)


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
anything = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3), max_leaves=6)
parameters = st.dictionaries(
    st.sampled_from(
        [
            *("binary_data_size", "classification", "sequence_id", "priority", "timeout"),
            *(f"shared_memory_{name}" for name in ("region", "offset", "byte_size")),
        ]
    ),
    scalars,
    max_size=2,
)
lengths = st.lists(st.integers(-1, 3) | st.integers(-(2**63), 2**63 - 1), max_size=3)
tensors = st.fixed_dictionaries(
    {"name": st.just("x"), "datatype": st.sampled_from([*DTYPES, ""]), "shape": lengths},
    optional={"data": anything, "parameters": parameters},
)
requests = st.fixed_dictionaries(
    {"inputs": st.lists(tensors, max_size=2)}, optional={"parameters": parameters}
)
HEADER = spelled("INT8", [2, 2], [[1, 2], [3, 4]])[:-2] + (
    b', {"name": "b", "datatype": "FP16", "shape": [2], "parameters": {"binary_data_size": 4}}],'
    b' "outputs": [{"name": "y"}], "parameters": {"sequence_id": 1, "timeout": 5}}'
)
MESSAGE = service_pb2.ModelInferRequest(
    model_name="m",
    inputs=[{"name": "x", "datatype": "INT8", "shape": [2], "contents": {"int_contents": [1, 2]}}],
    parameters={"priority": {"uint64_param": 1}},
).SerializeToString()


@settings(max_examples=300)
@given(requests, st.binary(max_size=8))
def test_any_json(request, tail):
    text = json.dumps(request).encode()
    assert_sound_or_refused(over_http, text + tail, len(text))


@settings(max_examples=400)
@given(damaged(HEADER))
def test_damaged_json(text):
    assert_sound_or_refused(over_http, text + bytes(4), len(text))


@settings(max_examples=400)
@given(damaged(MESSAGE))
def test_damaged_messages(data):
    assert_sound_or_refused(over_grpc, data)


@given(st.sampled_from([*DTYPES]), lengths, st.lists(st.binary(max_size=8), max_size=2))
def test_any_message(datatype, shape, raw):
    inputs = [{"name": "x", "datatype": datatype, "shape": shape}]
    message = service_pb2.ModelInferRequest(inputs=inputs, raw_input_contents=raw)
    assert_sound_or_refused(over_grpc, message.SerializeToString())


@given(st.data(), st.sampled_from(sorted(set(DTYPES) - {"BF16", "BYTES"})), st.booleans())
def test_json_flat_or_nested_gives_the_same_values(data, datatype, is_nested):
    shapes = arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
    array = data.draw(arrays.arrays(DTYPES[datatype], shapes))
    values = (array if is_nested and array.ndim and array.size else array.ravel()).tolist()
    [tensor] = over_http(spelled(datatype, list(array.shape), json.dumps(values))).inputs
    np.testing.assert_array_equal(tensor.array(), array, strict=True)


@pytest.mark.parametrize(
    ("datatype", "shape", "data", "cause"),
    [
        ("UINT8", [1], "[256]", "256 cannot be held in UINT8"),
        ("UINT64", [1], "[-1]", "-1 cannot be held"),
        ("INT32", [1], "[1.5]", "Expected `int`"),
        ("FP16", [1], "[70000]", "cannot be held in FP16"),
        ("FP32", [1], "[null]", "Expected `float`"),
        ("FP32", [1], "[true]", "Expected `float`"),
        ("FP32", [2], '["1", "1"]', "Expected `float`, got `str`"),
        ("FP32", [2], '[NaN, "1"]', "Expected `float`, got `str`"),
        ("FP32", [2], '["NaN", true]', "Expected `float`, got `bool`"),
        *(("FP32", [1], f'["{own}"]', "got `str`") for own in ("N", "nan", "inf", "", "1e3")),
        ("FP64", [1], "[1e999]", "out of range"),
        ("FP32", [1], "[{}]", "got `object`"),
        ("INT32", [1], '["1"]', "Expected `int`"),
        ("INT32", [1], "[true]", "Expected `int`"),
        ("INT32", [1], "[null]", "Expected `int`"),
        ("INT32", [1], "[NaN]", "Expected `int`"),
        ("INT64", [1], f"[{2**63}]", "cannot be held"),
        ("BOOL", [1], '["true"]', "Expected `bool`"),
        ("FP32", '["1"]', "[1]", "Expected `int`"),
        ("FP32", "[true]", "[1]", "Expected `int`"),
        ("BOOL", [1], "[2]", "Expected `bool`"),
        ("FP32", [2, 3], "[[1, 2], [3, 4], [5, 6]]", r"nested as \[2, 3\]"),
        ("FP32", [2, 2], "[[1], [2, 3, 4]]", "nested as"),
        ("FP32", [3], "[1, 2]", "needs 3 values, but its data has 2"),
        ("FP32", [1], "[[1]]", "must be one list"),
        ("FP32", [-1], "[1]", "negative"),
    ],
)
def test_a_value_is_never_changed_to_fit(datatype, shape, data, cause):
    with pytest.raises(Refusal, match=cause):
        over_http(spelled(datatype, shape, data))


def test_a_bool_is_one_of_two_bytes():
    inputs = [{"name": "x", "datatype": "BOOL", "shape": [1]}]
    message = service_pb2.ModelInferRequest(inputs=inputs, raw_input_contents=[b"\2"])
    with pytest.raises(Refusal, match="0 or 1"):
        over_grpc(message.SerializeToString())


@pytest.mark.parametrize(("shape", "count"), [([1], 10**6), ([10**7], 1)])
def test_a_shape_that_does_not_match_is_refused_before_any_large_allocation(shape, count):
    body = spelled("FP32", shape, json.dumps([0.5] * count))
    tracemalloc.start()
    try:
        with pytest.raises(Refusal, match=f"needs {math.prod(shape)} values"):
            over_http(body)
        assert tracemalloc.get_traced_memory()[1] < 3 * len(body) + 500_000
    finally:
        tracemalloc.stop()


@given(st.lists(st.integers(0, 200_000) | st.none(), max_size=30))
def test_tensors_in_an_arena_never_overlap(sizes):
    arena, held = Arena(memory := memoryview(bytearray(1 << 19))), []
    for mark, size in enumerate(sizes):
        if size is not None:
            held += [(mark, spot) for spot in arena.put([Tensor("", "", (), bytes([mark]) * size)])]
        elif held:
            arena.release([held.pop(len(held) // 2)[1]])
        assert all(memory[at : at + n].tobytes() == bytes([own]) * n for own, (at, n) in held)
    arena.release([spot for _, spot in held])
    assert arena.put([Tensor("", "", (), bytes(len(memory)))]) == [(0, len(memory))]


def test_a_lent_tensor_stays_in_place_until_both_have_released_it():
    arena = Arena(memory := memoryview(mmap.mmap(-1, 1 << 19)))
    spot, room = arena.lend(100_000, 10)
    room[:] = data = np.random.default_rng(0).bytes(100_000)
    cuts = slice(0, 10), slice(10, 50_011), slice(50_011, None)
    small, aligned, odd = tensors = [Tensor("", "", (), room[cut]) for cut in cuts]
    spots = arena.put(tensors)
    assert (type(small.data), aligned.data[0], odd.data[0] % 64) == (bytes, spot[0] + 10, 0)
    arena.release([spot])
    while arena.put([Tensor("", "", (), bytes(32 << 10))]):
        pass
    assert small.data + b"".join(memory[at : at + n] for at, n in spots) == data


def test_bodies_that_never_come_leave_room_for_others():
    arena = Arena(memoryview(bytearray(1 << 19)))
    assert len(list(iter(lambda: arena.lend(1 << 16, 0), None))) == 4
    assert arena.put([Tensor("", "", (), bytes(1 << 18))])


@settings(max_examples=400)
@given(damaged(MESSAGE + b"\x3a\x02ab\x3a\x81\x01" + bytes(129) + b"\x1a\x01c"))
def test_splitting_a_message_agrees_with_protobuf(data):
    try:
        rest, raw = grpc_fields.split(data, 7)
        (found := InferRequest.FromString(rest)).raw_input_contents.extend(map(bytes, raw))
    except (Refusal, DecodeError) as error:
        found = "groups" if "wire type" in str(error) else None
    try:
        assert found in ("groups", InferRequest.FromString(data))
    except DecodeError:
        assert found in ("groups", None)


def test_requests_of_one_form_keep_their_own_ids_values_and_deadlines():
    def calls(number):
        request = json.loads(spelled("INT8", [1], [number]))
        request |= {"id": str(number), "parameters": {"timeout": 10**9}}
        message = InferRequest(id=str(number), raw_input_contents=[bytes([number])])
        message.inputs.add(name="x", datatype="INT8", shape=[1])
        message.parameters["timeout"].int64_param = 10**9
        return over_http(json.dumps(request).encode()), over_grpc(message.SerializeToString())

    for first, second in zip(calls(1), calls(2), strict=True):
        assert [(c.id, c.inputs[0].array()[0]) for c in (first, second)] == [("1", 1), ("2", 2)]
        assert first.deadline < second.deadline
        assert first.outputs is second.outputs


def test_few_forms_are_kept_and_no_long_one():
    forms = Forms()
    for number in range(5000):
        forms.keep(number, 100, None)
    assert len(forms) <= 1024
    assert forms.keep("long", 5000, "made") == "made"
    assert "long" not in forms


def test_long_data_is_decoded_in_pieces_and_words_in_strings_are_left_alone():
    values = np.arange(300_000, dtype="f")
    values[::1000], values[1::1000] = np.nan, -np.inf
    name = 'a\\\\" NaN [' * 40
    request = json.loads(
        spelled("FP32", [1000, 300], json.dumps(values.reshape(1000, 300).tolist()))
    )
    request["inputs"][0]["name"] = name
    [tensor] = over_http(json.dumps(request).encode()).inputs
    assert tensor.name == name
    np.testing.assert_array_equal(tensor.array().ravel(), values)


@pytest.mark.parametrize(
    ("decode", "body"),
    [
        (over_http, b'{"a": "' + b"\\n" * 10**6 + b'NaN"}'),
        (over_http, b"[" + b'"",' * 10**6 + b"NaN]"),
        (over_http, b"NaN" * 10**6),
        (over_http, spelled("INT8", [10**5] + [1] * 10, [[[[[[[[[[[0]]]]]]]]]]] * 10**5)),
        (over_http, spelled("FP16", [10**6], [0] * 10**6)),
        (over_http, spelled("FP32", [300] * 10**6, [0])),
        (over_http, b'{"inputs": [], "outputs": [%s{"name":"ab"}]}' % (b'{"name":"ab"},' * 10**6)),
        (over_grpc, b"\x2a\0" * 10**6),
    ],
    ids=range(8),
)
def test_memory_stays_in_proportion_to_the_body(decode, body):
    tracemalloc.start()
    try:
        assert_sound_or_refused(decode, body)
        assert tracemalloc.get_traced_memory()[1] < 8 * len(body)
    finally:
        tracemalloc.stop()


def test_a_large_message_has_its_fields_counted_before_it_is_parsed():
    with pytest.raises(Refusal, match="at most 16,384 fields"):
        over_grpc(b"\x2a\0" * 10**6)
    inputs = [{"name": "x", "datatype": "UINT8", "shape": [2_000_000]}]
    message = service_pb2.ModelInferRequest(inputs=inputs, raw_input_contents=[bytes(2_000_000)])
    assert over_grpc(message.SerializeToString()).inputs[0].shape == (2_000_000,)


@pytest.mark.parametrize("word", ["NaN", "Infinity", "-Infinity"])
def test_a_number_that_json_lacks_is_not_taken_for_text(word):
    with pytest.raises(Refusal, match="JSON is not acceptable"):
        over_http(f'{{"inputs": [], "parameters": {{"sequence_id": {word}}}}}'.encode())


@pytest.mark.parametrize("has_words", [False, True])
def test_a_long_exchange_lets_others_run_and_takes_a_few_times_its_size(has_words):
    values = np.arange(400_000, dtype="f") % 10
    values[:: 1000 if has_words else len(values)] = np.nan if has_words else 0
    body = spelled("FP32", [100_000, 4], json.dumps(values.reshape(-1, 4).tolist()))

    async def echo():
        claim = Claim(Allowance(LIMITS))
        exchange = await http_bodies.decode("m", "", body, None, Regions(), LIMITS, claim)
        return await http_bodies.encode(exchange, Answer("1", exchange.call.inputs))

    async def with_turns_counted():
        task, turns = asyncio.create_task(echo()), 0
        while not task.done():
            turns += 1
            await asyncio.sleep(0)
        return task.result()[0], turns

    tracemalloc.start()
    try:
        pieces, turns = asyncio.run(with_turns_counted())
        assert tracemalloc.get_traced_memory()[1] < 4 * len(body)
    finally:
        tracemalloc.stop()
    assert turns > 2 * len(body) / 100_000
    [output] = json.loads(b"".join(pieces))["outputs"]
    np.testing.assert_array_equal(np.float32(output["data"]), values)

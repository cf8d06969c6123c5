"""Sequences, by their ids."""

import queue

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.models import model
from tests.sequences.models import COUNTER, counter, state_after, step
from tests.server.servers import (
    Server,
    as_json,
    infer,
    inputs_for,
    put,
    reply_on,
    same,
    until,
    written,
)


def take(client, value, sequence, name="counter", start=False, end=False, **options):
    flags = {"sequence_id": sequence, "sequence_start": start, "sequence_end": end}
    return infer(client, name, step(value), **flags, **options)


def test_each_id_keeps_its_own_state_across_connections(server, protocol):
    for turn in range(4):
        for sequence, base in ((7, 0), ("7", 10)):
            found = take(
                server.client(protocol), base + turn, sequence, start=turn == 0, end=turn == 3
            )
            same(found, 2 * state_after(range(base, base + turn + 1)))
    assert server.metric("open_sequences", "counter") == 0
    with pytest.raises(InferenceServerException, match="START flag"):
        take(server.client(protocol), 1, 7)


def test_state_is_not_among_the_models_tensors(server):
    found = server.call("/v2/models/counter")[1]
    assert [own["name"] for own in found["inputs"] + found["outputs"]] == ["x", "y"]


def test_a_second_start_begins_anew_and_a_refused_step_changes_nothing(client):
    take(client, 1, 1, start=True)
    same(take(client, 2, 1, start=True), 2 * state_after([2]))
    with pytest.raises(InferenceServerException, match="input 'x'"):
        infer(client, "counter", np.ones((1, 5), "f"), sequence_id=1, sequence_end=True)
    same(take(client, 3, 1, end=True), 2 * state_after([2, 3]))


def test_a_stream_carries_more_sequences_than_there_are_places(server):
    client, results = server.client("grpc"), queue.Queue()
    client.start_stream(lambda result, error: results.put(error or result))
    for turn in range(5):
        for sequence in range(1, 7):
            flags = {
                "sequence_id": sequence,
                "sequence_start": turn == 0,
                "sequence_end": turn == 4,
            }
            inputs = inputs_for(client, x=step(sequence + turn))
            client.async_stream_infer("counter", inputs, request_id=str(sequence), **flags)
    turns = dict.fromkeys(range(1, 7), 0)
    for _ in range(30):
        sequence = int((result := results.get(timeout=60)).get_response().id)
        turns[sequence] += 1
        same(result.as_numpy("y"), 2 * state_after(range(sequence, sequence + turns[sequence])))
    client.stop_stream()


def test_a_start_that_finds_no_place_times_out(client):
    for sequence in (1, 2):
        take(client, 0, sequence, start=True)
    with pytest.raises(InferenceServerException, match="timeout"):
        take(client, 0, 3, start=True, timeout=20_000)
    for sequence in (1, 2):
        same(take(client, 1, sequence, end=True), 2 * state_after([0, 1]))


def test_an_idle_sequence_expires(server, client):
    take(client, 1, 1, "brief", start=True)
    until(lambda: server.metric("open_sequences", "brief") == 0)
    with pytest.raises(InferenceServerException, match="is not open"):
        take(client, 2, 1, "brief")


def test_a_client_that_leaves_in_a_step_ends_its_sequence(server, client):
    take(client, 1, 5, start=True)
    with server.holding():
        request = as_json(step(2), parameters={"sequence_id": 5})
        (connection := server.connect()).sendall(written("counter", request))
        until(lambda: server.accepted("counter"))
        connection.close()
        until(lambda: server.metric("open_sequences", "counter") == 0)
    with pytest.raises(InferenceServerException, match="is not open"):
        take(client, 3, 5)


def test_control_inputs_and_a_first_state_from_a_file(tmp_path):
    controlled = model(
        "(float[n, 4] x, float[n, 4] h, float[n, 1] first, int32[n, 1] last, uint64[n, 1] id) "
        "=> (float[n, 7] y, float[n, 4] after)",
        "after = Add(x, h) a = Cast<to = 1>(last) b = Cast<to = 1>(id) "
        "y = Concat<axis = 1>(after, first, a, b)",
    )
    config = """max_batch_size: 2 sequence_batching {
      control_input [
        { name: "first" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1] } },
        { name: "last" control { kind: CONTROL_SEQUENCE_END int32_false_true: [5, 6] } },
        { name: "id" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 } }]
      state { input_name: "h" output_name: "after" dims: 4
              initial_state { dims: 4 data_file: "h" } }
    }"""
    folder = put(tmp_path / "models", "m", controlled, config)
    (folder / "initial_state").mkdir()
    np.float32([10, 20, 30, 40]).tofile(folder / "initial_state/h")
    with Server(tmp_path, "--model-repository", folder.parent) as server:
        assert take(server.client(), 0, 9, "m", start=True).tolist() == [[10, 21, 33, 40, 1, 5, 9]]
        assert take(server.client(), 0, 9, "m", end=True).tolist() == [[10, 22, 36, 40, 0, 6, 9]]


def test_state_from_a_flag_stays_on_its_version_through_a_reload(tmp_path):
    (path := tmp_path / "counter.onnx").write_bytes(COUNTER)
    with Server(tmp_path, path, "--state", "after=h", "--loading") as server:
        take(client := server.client(), 1, 1, start=True)
        path.write_bytes(counter(factor=3))
        client.load_model("counter")
        same(take(client, 2, 1), 2 * state_after([1, 2]))
        same(take(client, 2, 2, start=True), 3 * state_after([2]))


def test_a_step_that_is_cancelled_while_it_waits_ends_the_sequence_in_its_turn(server):
    def send(value, **more):
        request = as_json(step(value), parameters={"sequence_id": 8, **more})
        (connection := server.connect()).sendall(written("counter", request))
        return connection

    with server.holding():
        first = send(1, sequence_start=True)
        until(lambda: server.accepted("counter"))
        assert reply_on(send(2, timeout=20_000))[0] == 504
        client = server.client("grpc")
        with pytest.raises(InferenceServerException, match="Deadline"):
            take(client, 2, 8, client_timeout=1)
        client.is_server_live()
    assert [reply_on(first)[1]["outputs"][0]["data"]] == (2 * state_after([1])).tolist()
    until(lambda: server.metric("open_sequences", "counter") == 0)
    assert "is not open" in reply_on(send(3))[1]["error"]


def test_the_newest_version_may_be_named_or_not(client):
    for number, versions in enumerate([("", "1"), ("1", "")], 1):
        take(client, 1, number, start=True, model_version=versions[0])
        same(take(client, 2, number, end=True, model_version=versions[1]), 2 * state_after([1, 2]))


def test_a_stream_whose_every_request_waits_for_a_place_goes_on(server):
    """The step that would free a place comes after more than the stream reads ahead."""
    client, results, count = server.client("grpc"), queue.Queue(), 1100
    client.start_stream(lambda result, error: results.put(error or result))
    for turn in range(2):
        for sequence in range(1, count + 1):
            flags = {"sequence_start": turn == 0, "sequence_end": turn == 1}
            inputs, name = inputs_for(client, x=step(turn)), str(turn)
            client.async_stream_infer(
                "counter", inputs, request_id=name, sequence_id=sequence, **flags
            )
    found = [results.get(timeout=60) for _ in range(2 * count)]
    errors = [str(own) for own in found if isinstance(own, Exception)]
    assert sum("(--max-sequences)" in own for own in errors) == 1024
    assert sum("is not open" in own for own in errors) == 1024 == len(errors) / 2
    for result in (own for own in found if not isinstance(own, Exception)):
        same(result.as_numpy("y"), 2 * state_after(range(int(result.get_response().id) + 1)))
    client.stop_stream()


def test_a_step_whose_answer_does_not_fit_its_config_ends_its_sequence(tmp_path, root):
    config = """max_batch_size: 1 output { name: "y" dims: [2, 2] reshape { shape: 4 } }
      sequence_batching { state { input_name: "h" output_name: "after" dims: 4 } }"""
    echo = model(
        "(float[n, w] x, float[n, 4] h) => (float[n, w] y, float[n, 4] after)",
        "y = Neg(x) after = Neg(h)",
    )
    put(root, "m", echo, config)
    with Server(tmp_path, "--model-repository", root, "--axes", "w:1:8") as server:
        take(client := server.client(), 1, 1, "m", start=True)
        with pytest.raises(InferenceServerException, match="its sequence has ended"):
            infer(client, "m", np.ones((1, 5), "f"), sequence_id=1)
        with pytest.raises(InferenceServerException, match="is not open"):
            take(client, 2, 1, "m")

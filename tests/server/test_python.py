"""Triton's Python models. What is expected here is what Triton 2.51 does."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from tritonclient.utils import InferenceServerException

from tests.server.conftest import scaled
from tests.server.scripts import DECOUPLED, each, floats, ports, python, stream, tensors
from tests.server.servers import Server, as_json, has_ended, infer, inputs_for, put, same, until

SAYS = ports(y="STRING 1")
MOODY = """
def execute(self, requests):
    match get(requests[0]).flat[0]:
        case 1: raise ValueError("no \\x1b[2J\\nlike that")
        case 2: return [pb.InferenceResponse([], pb.TritonError("gone", pb.TritonError.NOT_FOUND))]
        case 3: return []
        case 4: return None
        case 5: os.abort()
        case 6: time.sleep(600)
        case 7: return [give(y=np.zeros(1, complex))]
    return [say(os.getpid()) for _ in requests]
"""
REPEAT = """
def execute(self, requests):
    for r in requests:
        threading.Thread(target=self.repeat, args=(r.get_response_sender(), get(r))).start()

def repeat(self, sender, values):
    for value in values:
        while value == -2 and not sender.is_cancelled():
            time.sleep(0.01)
        if value == -2:
            pb.Logger.log_warn("it was cancelled")
        bad = pb.InferenceResponse(error=pb.TritonError("odd one"))
        sender.send(bad if value == -1 else give(y=[value]))
    sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
CALLER = """
def call(self, name, request):
    inputs = request.inputs()
    return pb.InferenceRequest(model_name=name, inputs=inputs, requested_output_names=["y"])

async def execute(self, requests):
    [r] = requests
    one, other = await asyncio.gather(*(self.call("double", r).async_exec() for _ in "ab"))
    capsule = pb.get_output_tensor_by_name(one, "y").to_dlpack()
    y = pb.Tensor.from_dlpack("y", capsule).as_numpy() + np.from_dlpack(other.output_tensors()[0])
    flat = pb.InferenceRequest(model_name="repeat", inputs=[pb.Tensor("x", y[0])])
    each = [[t.as_numpy().item() for t in o.output_tensors()] for o in flat.exec(decoupled=True)]
    missing = self.call("nothing", r).exec().error()
    return [say(each, missing.code() == pb.TritonError.NOT_FOUND, pb.is_model_ready("double"))]
"""
SUMS = """
def initialize(self, args):
    self.sums = {}

def execute(self, requests):
    for slot, r in enumerate(requests):
        if get(r, "ready").item():
            self.sums[slot] = (0 if get(r, "start").item() else self.sums[slot]) + get(r).item()
    return [say(self.sums.get(slot), r.correlation_id()) for slot, r in enumerate(requests)]
"""
CONTROLS = " ".join(
    f'control_input {{ name: "{name}" control {{ kind: CONTROL_SEQUENCE_{name.upper()} '
    "int32_false_true: [0, 1] } }"
    for name in ("start", "ready")
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = (folder := tmp_path_factory.mktemp("python")) / "models"
    put(root, "double", scaled(2))
    body = """
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "x", "data_type": "TYPE_STRING", "dims": [-1]})
        config.add_output({"name": "y", "data_type": "TYPE_STRING", "dims": [-1]})
        config.set_max_batch_size(3)
        return config

    def initialize(self, args):
        import beside
        from . import beside as again
        self.count = pb.MetricFamily("texts", "Seen.", pb.MetricFamily.COUNTER).Metric({"a": "\\n"})

    def execute(self, requests):
        self.count.increment(len(requests))
        return [give(y=get(r)[:, ::-1], extra=get(r)) for r in requests]
    """
    (python(root, "texts", body, None) / "1/beside.py").touch()
    body = """
    def initialize(self, args):
        self.args = {**args, "model_config": json.loads(args["model_config"])["parameters"]}

    def execute(self, requests):
        [r] = requests
        get(r)[0] = 5
        names = [own.name() for own in r.inputs()]
        return [say(self.args, r.request_id(), json.loads(r.parameters()), names, get(r).tolist())]
    """
    more = 'parameters { key: "k" value { string_value: "v" } }'
    python(root, "about", body, SAYS + tensors("input", "o FP32 1 optional: true") + more)
    sizes = "say([get(own).shape for own in requests])"
    batcher = "dynamic_batching { max_queue_delay_microseconds: 30000000 }"
    each(root, "batches", sizes, f"max_batch_size: 3 {SAYS} {batcher}")
    ragged = ports("FP32 -1 allow_ragged_batch: true", "STRING 1")
    each(root, "ragged", sizes, f"max_batch_size: 2 {ragged} {batcher}")
    python(root, "repeat", REPEAT, ports() + DECOUPLED)
    python(root, "caller", CALLER, ports("FP32 1,4", "STRING 1"))
    python(root, "sums", SUMS, f"max_batch_size: 2 {SAYS} sequence_batching {{ {CONTROLS} }}")
    state = 'state { input_name: "h" output_name: "after" data_type: TYPE_FP32 dims: [1] }'
    total = 'give(y=get(r) + get(r, "h"), after=get(r) + get(r, "h"))'
    each(root, "state", total, f"{ports()} sequence_batching {{ {state} }}")
    with Server(folder, "--model-repository", root) as own:
        yield own


def said(client, model, x, **options):
    return json.loads(infer(client, model, x, **options).item())


def test_a_model_with_no_config_completes_it_and_any_bytes_survive(server, client):
    x = np.array([[b"\xff\0", b"", "é".encode()]], object)
    same(infer(client, "texts", x), x[:, ::-1])
    config = server.call("/v2/models/texts/config")[1]
    assert (config["backend"], config["max_batch_size"]) == ("python", 3)
    until(lambda: re.search(rb'\ntexts\{a="\\n"\} [12].0', server.call("/metrics")[1]))


def test_a_model_gets_its_arguments_and_the_requests_own(server, client):
    args, *request = said(client, "about", floats(1, 2), request_id="7", parameters={"mine": 3})
    assert request == ["7", {"mine": 3}, ["x"], [5, 2]]
    assert args == {
        "model_config": {"k": {"string_value": "v"}},
        "model_instance_kind": "CPU",
        "model_instance_name": "about_0",
        "model_instance_device_id": "0",
        "model_repository": str(server.folder / "models/about"),
        "model_version": "1",
        "model_name": "about",
    }


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"o": floats(1)}, "needs input 'x'"),
        ({"x": floats(1), "z": floats(1)}, "has no input 'z'"),
        ({"x": floats([1])}, r"has shape \[1, 1\]"),
    ],
)
def test_a_bad_request_never_reaches_the_code(client, arrays, cause):
    with pytest.raises(InferenceServerException, match=cause):
        client.infer("about", inputs_for(client, **arrays))


@pytest.mark.parametrize(
    ("model", "shapes", "batches"),
    [
        ("batches", [(1, 2), (3, 5), (2, 2)], [[[1, 2], [2, 2]], [[3, 5]], [[1, 2], [2, 2]]]),
        ("ragged", [(1, 2), (1, 3)], [[[1, 2], [1, 3]]] * 2),
    ],
)
def test_batches_are_made_as_the_config_asks(server, model, shapes, batches):
    def ask(shape):
        reply = server.call(f"/v2/models/{model}/infer", as_json(np.ones(shape)))[1]
        return sorted(json.loads(reply["outputs"][0]["data"][0])[0])

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(ask, shapes)) == batches


def test_a_model_calls_others(server):
    x = floats([1, 2, 3, 4])
    assert said(server.client(), "caller", x) == [[[4], [8], [12], [16], []], True, True]


@pytest.mark.parametrize("wants_the_end", [False, True])
def test_a_decoupled_model_answers_many_times(server, wants_the_end):
    with stream(server) as (client, reply):
        for x in floats(1, -1, 3), floats(4):
            inputs = inputs_for(client, x=x)
            client.async_stream_infer("repeat", inputs, enable_empty_final_response=wants_the_end)
            for value in x:
                result, error = reply()
                if value < 0:
                    assert error.message() == "odd one"
                    continue
                assert result.as_numpy("y") == value
                assert not result.get_response().parameters["triton_final_response"].bool_param
            if wants_the_end:
                last = reply()[0].get_response()
                assert last.parameters["triton_final_response"].bool_param
                assert not last.outputs


def test_a_decoupled_model_needs_a_stream_and_hears_when_that_ends(server):
    assert server.call("/v2/models/repeat/infer", as_json([1]))[0] == 501
    with stream(server) as (client, reply):
        client.async_stream_infer("repeat", inputs_for(client, x=floats(1, -2)))
        reply()
    until(lambda: "WARNING repeat_0: it was cancelled" in server.log)


def test_sequences_keep_their_slots_and_their_state(server, client):
    for number, (id_, x, total) in enumerate([(8, 1, 1), (9, 10, 10), (9, 5, 15), (8, 2, 3)]):
        step = {"sequence_id": id_, "sequence_start": number < 2, "sequence_end": number > 1}
        assert said(client, "sums", floats([x]), **step) == [total, id_]
    for total in 2, 4:
        step = {"sequence_id": 1, "sequence_start": total == 2, "sequence_end": total == 4}
        same(infer(client, "state", floats(2), **step), floats(total))


def test_a_failure_is_only_its_own_requests(tmp_path, root):
    python(root, "moody", MOODY, SAYS)
    flags = "--model-repository", root, "--python-timeout", 1.5
    with Server(tmp_path, *flags, raises=True) as server:
        [first] = said(client := server.client(), "moody", floats(0))
        causes = {
            1: (500, "ValueError: no"),
            2: (404, "gone"),
            3: (500, "a response for each request"),
            4: (500, "never gave its last response"),
            7: (500, "complex128, which is not supported"),
            5: (503, "ended by signal 6"),
            6: (503, "hung for 1.5 s"),
        }
        pids = []
        for x, (status, cause) in causes.items():
            found, reply = server.call("/v2/models/moody/infer", as_json([x]))
            assert (found, cause in reply["error"]) == (status, True), reply
            pids += said(client, "moody", floats(0))
        assert (pids[:5], len(set(pids))) == ([first] * 5, 3)
        assert not any(map(psutil.pid_exists, pids[:-1]))
        assert b'restarts_total{process="python"} 2.0' in server.call("/metrics")[1]
        assert "\x1b" not in server.log

        last = psutil.Process(pids[-1])
        with server.restarting():
            server.children("models")[0].kill()
        until(lambda: has_ended(last))
        assert said(client, "moody", floats(0)) != [last.pid]


def test_requests_behind_a_crash_are_answered_by_the_next_process(tmp_path, root):
    python(root, "moody", MOODY, SAYS)
    with Server(tmp_path, "--model-repository", root) as server, stream(server) as (client, reply):
        for values in [0] * 30, [0, 0, 5, 0, 0, 0]:
            for x in values:
                client.async_stream_infer("moody", inputs_for(client, x=floats(x)))
            assert [reply()[1] is not None for _ in values] == [x == 5 for x in values]


def test_a_timeout_and_a_full_queue_are_refused(tmp_path, root):
    python(root, "moody", MOODY, SAYS)
    flags = "--model-repository", root, "--max-queue", 1, "--python-timeout", 2
    with Server(tmp_path, *flags) as server, ThreadPoolExecutor() as threads:
        path = "/v2/models/moody/infer"
        assert server.call(path, as_json([6], parameters={"timeout": 50_000}))[0] == 504
        waiting = threads.submit(server.call, path, as_json([0]))
        until(lambda: server.metric("inference_pending_request_count", "moody"))
        assert (server.call(path, as_json([0]))[0], waiting.result()[0]) == (429, 200)


def test_instances_warm_up_finalize_and_say_why_they_do_not_load(tmp_path, root):
    body = """
    def initialize(self, args):
        name = args["model_instance_name"]
        __import__("atexit").register(lambda: time.sleep(0.2) or print("exit of", name))

    def execute(self, requests):
        print("given", get(requests[0]).shape)
        return [say()]

    def finalize(self):
        time.sleep(0.2)
        pb.Logger.log_info("finalized")
    """
    sample = 'inputs { key: "x" value { data_type: TYPE_FP32 dims: [3] random_data: true } }'
    warm = f'model_warmup {{ name: "w" batch_size: 2 count: 2 {sample} }}'
    python(root, "fine", body, f"max_batch_size: 2 {SAYS} instance_group {{ count: 2 }} {warm}")
    each(root, "cold", "1 / 0", f"max_batch_size: 2 {SAYS} {warm}")
    python(root, "unready", "execute = None\ndef initialize(self, args): os._exit(3)", SAYS)
    python(root, "broken", "import missing", SAYS)
    with Server(tmp_path, "--model-repository", root, raises=True) as server:
        reasons = {o["name"]: o["reason"] for o in server.call("/v2/repository/index", {})[1]}
        assert server.log.count("given (2, 3)") == 2
        assert len(server.children("models")[0].children()) == 2
    assert re.search("model_warmup 'w' failed: .*ZeroDivisionError", reasons["cold"])
    assert "ended with status 3, in initialize" in reasons["unready"]
    assert "No module named 'missing'" in reasons["broken"]
    assert sorted(re.findall(r"INFO (\w+): finalized", server.log)) == ["fine_0_0", "fine_0_1"]
    assert server.log.count("exit of") == 2

import numpy as np
import pytest

from tests import models
from tests.sequences.models import COUNTER
from tests.server.conftest import STATEFUL, scaled
from tests.server.scripts import DECOUPLED, each, ensemble, floats, ports, python, stream, tensors
from tests.server.servers import Server, as_json, infer, inputs_for, put, same, until
from tests.server.test_python import REPEAT

ROWS = f"max_batch_size: 4 {ports('FP32 4', 'FP32 4')}"
# Each of two instances waits for the other, so they end only if they run together.
MEET = """
def execute(self, requests):
    here = f"{pb.get_model_dir()}/../.{get(requests[0]).sum()}"
    open(f"{here}-{os.getpid()}", "w").close()
    import glob
    while len(glob.glob(f"{here}-*")) < 2:
        time.sleep(0.01)
    return [give(y=get(requests[0]))]
"""
REFUSED = {
    "loop": (["triple x=b y=y", "add x=x,w=y y=b"], "its steps form a cycle: "),
    "one": (["other x=x y=y"], "ensembles form a cycle: "),
    "other": (["one x=x y=y"], "ensembles form a cycle: "),
    "absent": (["nothing x=x y=y"], "unknown model: 'nothing'"),
    "typed": (["text x=x y=y"], "tensor 'y' is BYTES [-1, 1] as output 'y' of 'text', but FP32"),
    "narrow": (["wide x=x y=b", "triple x=x y=y"], "but FP32 [-1, 5] as input 'x' of 'wide'"),
    "misnamed": (["triple x=x z=y"], "'triple' has no output 'z'"),
    "unfed": (["add w=x y=y"], "no input_map gives 'add' its input 'x'"),
    "unmade": (["triple x=x y=b"], "nothing makes tensor 'y'"),
    "twice": (["triple x=x y=y", "add x=x y=y"], "tensor 'y' is both"),
    "small": (["single x=x y=y"], "max_batch_size is 4, but that of 'single' is 1"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = (folder := tmp_path_factory.mktemp("ensembles")) / "models"
    put(root, "triple", scaled(3))
    put(root, "single", scaled(2), "max_batch_size: 1")
    put(root, "wide", models.double("n, 5"))
    put(root, "counter", COUNTER, STATEFUL % (10**8, 2))
    optional = tensors("input", "w FP32 4 optional: true")
    each(root, "add", "give(y=sum(t.as_numpy() for t in r.inputs()))", ROWS + optional)
    each(
        root,
        "text",
        "say(1 / int(get(r).sum()))",
        f"max_batch_size: 4 {ports('FP32 4', 'STRING 1')}",
    )
    python(root, "meet", MEET, f"{ROWS} instance_group {{ count: 2 }}")
    python(root, "repeat", REPEAT, ports() + DECOUPLED)
    each(root, "negate", "give(y=-get(r))", ports())

    note = tensors("output", "note STRING 1")
    ensemble(
        root,
        "chain",
        ROWS + optional + note,
        "add x=b,w=w y=y",
        "triple x=x y=b",
        "text x=x y=note",
    )
    ensemble(root, "a_nest", ROWS, "chain x=x y=b", "triple x=b y=y")
    ensemble(root, "fork", ROWS, "meet x=x y=a", "meet x=x y=b", "add x=a,w=b y=y")
    ensemble(root, "flat", ports("FP32 4", "FP32 4"), "triple x=x y=b", "negate x=b y=y")
    ensemble(root, "drip", ports(), "negate x=x y=a", "repeat x=a y=b", "negate x=b y=y")
    ensemble(root, "counts", ROWS, "triple x=x y=b", "counter x=b y=y")
    for name, (steps, _) in REFUSED.items():
        ensemble(root, name, ROWS, *steps)
    with Server(folder, "--model-repository", root, "--loading", raises=True) as own:
        yield own


@pytest.mark.parametrize(
    ("model", "x", "factor"),
    [
        ("chain", models.rows(1, 2), 3),
        ("a_nest", models.rows(1), 9),
        ("flat", floats(1, 2, 3, 4), -3),
    ],
)
def test_tensors_pass_from_step_to_step(client, model, x, factor):
    same(infer(client, model, x), x * factor)


def test_an_optional_input_is_passed_on(client):
    x = models.rows(1)
    same(client.infer("chain", inputs_for(client, x=x, w=x)).as_numpy("y"), 4 * x)


def test_branches_run_together(server):
    same(infer(server.client(), "fork", models.rows(1)), 2 * models.rows(1))


def test_a_step_that_fails_is_named_unless_its_output_is_not_wanted(server):
    status, reply = server.call("/v2/models/chain/infer", zeros := as_json(np.zeros((1, 4))))
    assert status == 500
    assert reply["error"].startswith("in ensemble 'chain', execute of instance 'text_0' failed")
    assert server.call("/v2/models/chain/infer", zeros | {"outputs": [{"name": "y"}]})[0] == 200


def test_the_steps_after_a_decoupled_one_run_for_each_answer(server):
    with stream(server) as (client, reply):
        inputs = inputs_for(client, x=floats(-5, -6, -7))
        client.async_stream_infer("drip", inputs, enable_empty_final_response=True)
        assert [reply()[0].as_numpy("y").item() for _ in range(3)] == [-5, -6, -7]
        assert not reply()[0].get_response().outputs


def test_a_sequence_reaches_the_model_that_keeps_state(client):
    for start in True, False:
        step = {"sequence_start": start, "sequence_end": not start}
        direct = infer(client, "counter", 3 * models.rows(1), sequence_id=1, **step)
        same(infer(client, "counts", models.rows(1), sequence_id=2, **step), direct)


@pytest.mark.parametrize("name", REFUSED)
def test_a_cycle_or_a_mismatch_is_refused_by_name(server, name):
    [own] = [own for own in server.call("/v2/repository/index", {})[1] if own["name"] == name]
    assert (own["state"], REFUSED[name][1] in own["reason"]) == ("UNAVAILABLE", True), own


def test_an_ensemble_is_ready_with_its_models_and_loads_them(server):
    client = server.client()
    client.unload_model("negate")
    assert not client.is_model_ready("flat")
    client.load_model("flat")
    assert client.is_model_ready("flat")
    assert server.call("/v2/models/flat")[1]["platform"] == "ensemble"


@pytest.mark.parametrize("target", ["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensors_between_engines_stay_on_the_gpu(tmp_path, root, target):
    put(root, "double", scaled(2))
    put(root, "triple", scaled(3))
    each(root, "negate", "give(y=-get(r))", ROWS)
    ensemble(root, "all", ROWS, "double x=x y=a", "triple x=a y=b", "negate x=b y=y")
    with Server(tmp_path, "--model-repository", root, "--lazy", target=target) as server:
        for count in 1, 3:
            same(infer(server.client(), "all", x := models.rows(1, count)), -6 * x)
        assert "<Ensemble of double, triple, negate; on the GPU: a>" in server.log


def test_an_ensemble_loads_once_the_model_that_it_lacked_has_come(tmp_path, root):
    ensemble(root, "whole", ROWS, "triple x=x y=y")
    with Server(tmp_path, "--model-repository", root, "--poll", 0.05) as server:
        put(root, "triple", scaled(3))
        until(lambda: server.client().is_model_ready("whole"))
        same(infer(server.client(), "whole", models.rows(1)), 3 * models.rows(1))

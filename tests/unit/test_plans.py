"""Planning, with no backend and no device."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest

from asynctrt import Buckets, DeviceError, InputError, ModelError, steps
from asynctrt.graph import onnx_file
from asynctrt.graph.models import read
from asynctrt.options import Options
from asynctrt.planning.candidates import first_that_works, plans
from tests import models
from tests.pool.test_batch_axes import FREEABLE
from tests.pool.test_padding import MASKED_MEAN, MEAN, RANGE


def planned(model, **options):
    return list(plans(read(model), Options.of(**options)))


def said(plan):
    return {choice.name: choice[1:] for choice in plan.choices}


@pytest.mark.parametrize(
    ("model", "options", "rows"),
    [
        (FREEABLE["flattened"], {}, [128, 32, 1]),
        (FREEABLE["flattened"], {"max_batch": 8}, [8, 1]),
        (FREEABLE["flattened"], {"batching": False}, [1]),
        (models.D, {}, [128, 32]),
        (models.SOFTMAX_OVER_ROWS, {}, [32]),
    ],
    ids=range(5),
)
def test_the_fastest_plan_is_first_and_only_the_last_is_the_plainest(model, options, rows):
    found = planned(model, **options)
    assert [plan.profiles.max_rows for plan in found] == rows
    assert [plan.is_plainest for plan in found] == [False] * (len(rows) - 1) + [True]
    assert len({plan.digest for plan in found}) == len(rows)
    assert all(plan.options is found[0].options for plan in found)
    with pytest.raises(dataclasses.FrozenInstanceError):
        found[0].findings = None


def test_a_plan_that_fails_or_is_declined_gives_way_and_the_last_error_is_raised():
    def attempt(plan):
        tried.append(plan.profiles.max_rows)
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    candidates = planned(FREEABLE["flattened"])
    tried, outcomes = [], [DeviceError("first"), None, "built"]
    assert (first_that_works(candidates, attempt), tried) == ("built", [128, 32, 1])
    outcomes = [ModelError("first"), ModelError("second"), ModelError("last")]
    with pytest.raises(ModelError, match="last"):
        first_that_works(candidates, attempt)
    outcomes = [InputError("the caller's")]
    with pytest.raises(InputError):
        first_that_works(candidates, attempt)


def test_the_digest_follows_what_is_built_and_not_how_it_was_asked_for():
    def digest(model=models.D, **options):
        return planned(model, **{"max_batch": 4} | options)[0].digest

    whole = {"x": ((1, 4), (4, 4))}
    same = [{}, {"shapes": whole}, {"profiles": [whole]}, {"axes": {"n": (1, 4)}}, {"streams": 1}]
    assert len({digest(**options) for options in same}) == 1
    others = [{"max_batch": 5}, {"precision": "fp16"}, {"refittable": True}, {"workspace": 1 << 20}]
    others += [{"after": {"y": steps.top_k(1)}}, {"model": models.TRIPLE}, {}]
    assert len({digest(**options) for options in others}) == len(others)


@pytest.mark.parametrize(
    ("model", "options", "name", "choice", "reason"),
    [
        (models.D, {}, "batching", "on", "the graph keeps rows independent"),
        (models.D, {}, "max_batch", "128", "a row is light"),
        (models.D, {"max_batch": 3}, "max_batch", "3", "max_batch= was passed"),
        (models.double("n, 3, 1024, 1024"), {}, "max_batch", "4", "more rows would move"),
        (models.double("4, 4"), {}, "max_batch", "4", "allow no more"),
        (models.SOFTMAX_OVER_ROWS, {}, "batching", "off", "changes with the other rows"),
        (models.rowwise("y = Unheard(x)"), {}, "batching", "off", "Unheard"),
        (FREEABLE["flattened"], {}, "rewrite", "free the batch axis", "takes one row"),
        (MASKED_MEAN, {"axes": RANGE}, "padding", "is padded to [16,", "the graph shows"),
        (MEAN, {"axes": {"t": (1, 64)}}, "padding", "off", "padding changes output 'y'"),
        (MEAN, {"buckets": Buckets([8], exact=False)}, "padding", "[8]", "exact=False"),
    ],
    ids=range(11),
)
def test_each_choice_has_its_reason(model, options, name, choice, reason):
    plan = planned(model, **options)[0]
    assert (choice in said(plan)[name][0], reason in said(plan)[name][1]) == (True, True), str(plan)
    assert reason in str(plan)


def test_the_graph_is_parsed_once_for_all_the_plans(monkeypatch):
    parsed, parse = [], onnx_file.parse
    monkeypatch.setattr(onnx_file, "parse", lambda *given: parsed.append(1) or parse(*given))
    assert (len(planned(FREEABLE["flattened"])), len(parsed)) == (3, 1)


def test_inspect_shows_the_plan_where_nothing_can_run(tmp_path):
    (tmp_path / "m.onnx").write_bytes(models.D)
    program = (
        "import sys; sys.modules.update(onnxruntime=None, cuda=None, tensorrt=None)\n"
        "from asynctrt.cli.main import app; app(['inspect', sys.argv[1]])"
    )
    command = [sys.executable, "-c", program, tmp_path / "m.onnx"]
    text = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2])
    assert ("a row is light" in text, "needs onnxruntime" in text) == (True, True), text

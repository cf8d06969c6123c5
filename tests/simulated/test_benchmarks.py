"""The benchmarks of many models and of overlap, on small models. Speed is never judged."""

import asyncio
import inspect
import re
from contextlib import ExitStack

import numpy as np
import pytest

from asynctrt import Buckets
from asynctrt.cuda.device import get_device
from asynctrt.policy import Policy
from tests import models
from tests.benchmarks import limits, memory, overlap, policy, rounds, sequences, zoo
from tests.benchmarks.bare import Lane, joined, load_engine
from tests.benchmarks.report import Report
from tests.benchmarks.workloads import MODELS, Workload
from tests.simulation.install import RTX
from tests.simulation.tensorrt import state

pytestmark = RTX

ROWS = [models.rows(value) for value in range(40)]
FLOATS = Workload(models.D, {}, ROWS)
SENTENCES = Workload(
    models.double("n, w"),
    {"buckets": Buckets([2, 4], {"x": 0})},
    [{"x": models.rows(value, width=1 + value % 4)} for value in range(64)],
)
ALWAYS = {
    *(zoo.POOL, zoo.ALONE, limits.CEILING, limits.FLOOR),
    *("Pinned memory", "Against the ceiling", "One caller against the floor"),
}


class Figures(Report):
    def __init__(self):
        super().__init__()
        self.figures = {}

    def figure(self, name, value):
        self.figures[name] = value


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    for name, value in {"ROUNDS": 1, "RAMP": 0, "SCALE": 0.05}.items():
        monkeypatch.setattr(rounds, name, value)


def measured(setting_up):
    async def main():
        async with setting_up as measure:
            return await measure(report)

    report = Figures()
    return asyncio.run(main()), report.figures


@pytest.mark.parametrize(
    ("name", "workload", "own"),
    [
        ("resnet50", FLOATS, {limits.COPYING, "Its cores, less the copies' at that rate"}),
        ("minilm", SENTENCES, {zoo.SORTED, "Against sorted batches"}),
        ("floats", FLOATS, {zoo.LOOP, "pool.infer on uvloop", "Against the limit of trio"}),
    ],
    ids=["ceiling", "sorted batches", "loop"],
)
def test_a_model_is_measured_against_its_limit(simulated, name, workload, own):
    summary, figures = measured(zoo.set_up(name, workload))
    assert ALWAYS | own <= figures.keys()
    assert min(summary.rate, summary.share, summary.p50, summary.floor) > 0


@pytest.mark.parametrize("name", ["recurrent", "ranker"])
def test_a_lane_takes_any_inputs_and_outputs(simulated, name):
    workload = MODELS[name](None)
    with get_device(0), ExitStack() as stack:
        engine = load_engine(stack, limits.one_profile(workload))
        feed = joined(engine, workload.requests[:3])
        lane = Lane(stack, engine, feed)
        lane.outputs[0][...] = 0
        lane.blocking(lane.replay)
        (expected,) = models.alone(workload.onnx, [feed])
        assert lane.rows == 3
        for spec, output in zip(engine.outputs, lane.outputs, strict=True):
            np.testing.assert_allclose(output, expected[spec.name], atol=1e-5)


def test_a_lane_takes_the_narrowest_profile_that_fits(simulated):
    profiles = [{"x": ((1, 4), (most, 4))} for most in (32, 1, 4)]
    with get_device(0), ExitStack() as stack:
        engine = load_engine(stack, models.engine(models.D, profiles=profiles))
        lanes = [Lane(stack, engine, models.rows(0, count)) for count in (1, 4, 5)]
        assert [lane.profile for lane in lanes] == [1, 2, 0]


@pytest.mark.parametrize("is_faulty", [False, True])
def test_overlap_counts_the_answers_that_differ(simulated, monkeypatch, is_faulty):
    def drift(context, captured, outputs):
        outputs["y"] += len(state.launches)

    if is_faulty:
        monkeypatch.setattr(state, "tamper", drift)
    monkeypatch.setattr(overlap, "SECONDS", 0.1)
    monkeypatch.setattr(overlap, "ROUNDING", 0)
    _, figures = measured(overlap.set_up(FLOATS))
    assert "One profile: a batch of 4, built for 1 to 32" in figures
    assert sum(name.startswith("Default: a batch") for name in figures) == len(overlap.SIZES)
    assert {value.startswith("0 of") for value in figures.values()} == {not is_faulty}


def test_every_rule_that_the_policy_names_is_measured_on_and_off(simulated, monkeypatch):
    rules = {*policy.RULES, *policy.RULES_AT_OPEN}
    named = set(re.findall(r"\[(.+?)\]", inspect.getsource(Policy)))
    tried = {rule for loads in policy.TRIED.values() for own in loads.values() for rule in own}
    assert named <= tried <= rules
    monkeypatch.setitem(policy.TRIED, "floats", {policy.ALONE: sorted(rules)})
    _, figures = measured(policy.set_up("floats", FLOATS))
    assert figures.keys() == {policy.ALONE, *(f"  without [{rule}]" for rule in rules)}


def test_the_benchmarks_of_sequences(simulated, monkeypatch):
    small = {"STREAMS": 8, "WIDTH": 4, "DECODERS": 3, "PROMPTS": range(2, 40, 16), "TOKENS": 2}
    small |= {"AXES": {"length": (1, 16), "past": (0, 40)}, "CANCELLED_AMONG": 20}
    for name, value in (small | {"holdings": lambda: np.zeros(4)}).items():
        monkeypatch.setattr(sequences, name, value)
    assert measured(sequences.set_up_recurrent())[1]["Bytes over the bus for a step"].startswith(
        "32 "
    )
    assert "Against one sequence" in measured(sequences.set_up_picking(1, 64, 10))[1]
    wrong = measured(sequences.set_up_cancelling())[1]["Wrong, in four rounds"]
    assert wrong.startswith("0; 8 cancelled")


@pytest.mark.parametrize("gaps", [0, 6, 30])
@pytest.mark.parametrize(("leak", "expected"), [(0, 12), (1, 24)])
def test_gaps_left_by_earlier_parts_hide_no_growth(simulated, gaps, leak, expected):
    kept = []

    async def control():
        kept.append(1 / 8)

    async def cycle():
        kept.append((1 + leak) / 8)

    def in_use():
        pages = np.ceil(max(sum(kept) - gaps, 0) / 2)
        return np.array([2 * memory.MIB * pages, 0])

    found = asyncio.run(memory.growths(control, cycle, in_use, count=96))
    assert np.array(found).tolist() == [[12, 0], [expected, 0]]

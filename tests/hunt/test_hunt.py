"""A few seeds of the hunt. `python -m tests.hunt.run` tries many."""

import pytest

from asynctrt.graph.analysis import control
from asynctrt.graph.analysis.operators.call import RULES
from tests.hunt.drafts import Draft, Tensor
from tests.hunt.layers import LAYERS
from tests.hunt.trials import trial

# The first three are not in the draft's opset. Each shares its rule with one that is drawn.
NOT_DRAWN = {"Scatter", "Upsample", "Swish", "SimplifiedLayerNormalization"}
NOT_DRAWN |= {"ai.onnx.ml.LinearClassifier"}
NOT_DRAWN |= {f"ai.onnx.ml.TreeEnsemble{kind}" for kind in ("", "Classifier", "Regressor")}


def test_no_answer_is_wrong_and_many_graphs_merge_and_pad():
    pytest.importorskip("onnxruntime", "1.23", "the graphs have opset 23")
    outcomes = [trial(seed, cache=False) for seed in range(100)]
    assert [outcome for outcome in outcomes if outcome.wrong] == []
    assert sum(outcome.merged for outcome in outcomes) > 60
    assert sum(outcome.padded for outcome in outcomes) > 35


def test_the_layers_use_each_operator_that_has_a_rule():
    used = set()
    for seed in range(120):
        draft = Draft(seed)
        draft.tensors = [Tensor("x", ((2, 4, 4),))]
        for layer in LAYERS:
            layer(draft, draft.tensors[0])
        used |= {f"{node.domain}.{node.op_type}".lstrip(".") for node in draft.nodes}
    assert {*RULES, *control.RULES} - used == NOT_DRAWN

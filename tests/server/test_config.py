"""config.pbtxt."""

import re

import pytest

import asynctrt
from asynctrt import ModelError, State
from asynctrt.server.models.config import read_config
from asynctrt.server.models.options import pool_options
from asynctrt.server.models.served import ServedModel
from asynctrt.server.models.sources import Sources
from tests.models import D
from tests.server.servers import put

USUAL = """# A café's model
name: "m"
platform: "onnxruntime_onnx"
max_batch_size: 8
input [
  {
    name: "x"
    data_type: TYPE_FP32
    dims: [ 4 ]
  }
]
dynamic_batching { }
"""


@pytest.fixture
def read(tmp_path):
    def read(text):
        (folder := tmp_path / "m").mkdir(exist_ok=True)
        (folder / "config.pbtxt").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_config(folder)

    return read


@pytest.mark.parametrize(
    "saved",
    [
        USUAL.replace("\n", "\r\n"),
        USUAL.replace("\n", "\r"),
        USUAL.encode("utf-8-sig"),
        USUAL.replace("  ", "\t").replace("\n", " \n\n").rstrip(),
        USUAL.replace('"', "'"),
    ],
)
def test_it_reads_the_same_however_it_is_saved(read, saved):
    assert read(saved) == read(USUAL)


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (USUAL.encode("utf-16"), "line 1: this is not UTF-8"),
        (USUAL.replace("é", "e").encode("utf-16-le"), "line 2"),
        (f"\n\n{USUAL}".encode("cp1252"), "line 3: this is not UTF-8"),
        (USUAL.replace('"x"', "\u201cx\u201d"), "line 7"),
        (USUAL.replace("max_batch_size", "max_batch"), 'line 4: .*no field named "max_batch"'),
        (USUAL.replace("TYPE_FP32", "FP32"), "line 8"),
        (USUAL.replace("TYPE_FP32", "99"), "99 is not a value of data_type"),
        (USUAL[:-3], "line 12"),
        (USUAL + "max_batch_size: 2", "line 13"),
        (USUAL.replace('"m"', '"other"'), "not that of its folder"),
    ],
)
def test_a_mistake_is_named_with_its_line(read, saved, cause):
    with pytest.raises(ModelError, match=f"config.pbtxt.*({cause})"):
        read(saved)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ('backend: "dali"', "backend 'dali'"),
        ('platform: "tensorflow_graphdef"', "platform 'tensorflow_graphdef'"),
        ('batch_input { target_name: "a" }', "batch_input"),
        ("model_transaction_policy { decoupled: true }", "model_transaction_policy.decoupled"),
        ('cc_model_filenames { key: "9.0" value: "a" }', "cc_model_filenames"),
        ('max_batch_size: 2 input { name: "s" is_shape_tensor: true }', "input.is_shape_tensor"),
        ('output { name: "y" label_filename: "../labels" }', "'../labels', which is outside"),
    ],
)
def test_what_would_change_answers_is_refused_by_name(read, text, name):
    with pytest.raises(ModelError, match=re.escape(name)):
        read(text)


def test_what_has_no_effect_is_listed(read):
    text = """dynamic_batching { max_queue_delay_microseconds: 100 preserve_ordering: true }
    optimization { cuda { graphs: true } } model_transaction_policy { decoupled: false }
    parameters { key: "metadata" value { string_value: "{}" } } parameters { key: "threads" }
    instance_group { count: 2 passive: true }"""
    assert sorted(read(text).ignored) == [
        "dynamic_batching.max_queue_delay_microseconds",
        "instance_group.passive",
        "optimization",
        "parameters.threads",
    ]
    assert read(USUAL).ignored == ()


def test_fields_become_the_pools_options_and_flags_win(read):
    groups = "instance_group [{ count: 2 gpus: [0, 1] }, { count: 1 gpus: 1 }]"
    config = read(USUAL.replace("{ }", "{ default_queue_policy { max_queue_size: 5 } }") + groups)
    placed = {"device": ["cuda:0", "cuda:1"], "streams": 3, "max_batch": 8, "max_queue": 5}
    placed["batching"] = "declared"
    assert pool_options(config, {}, {"x": (-1, 4)}) == placed
    assert pool_options(config, {"device": "cpu"}, {}) == {**placed, "device": "cpu"}
    on_cpu, usual = read("instance_group { kind: KIND_CPU }"), {"max_queue": 4096}
    assert pool_options(on_cpu, {}, {}) == {"device": "cpu", **usual}
    stateful = read('sequence_batching { state { input_name: "h[0]" output_name: "o[0]" } }')
    assert pool_options(stateful, {}, {}) == {"state": State({"o[0]": "h[0]"}), **usual}


@pytest.mark.parametrize(
    ("text", "declared", "expected"),
    [
        (USUAL, (-1, -1), [(1, 4), (8, 4)]),
        (USUAL, (), [(1, 4), (8, 4)]),
        ('input { name: "x" dims: [-1, 3, 8] }', (-1, 3, -1), [(1, 3, 8), (32, 3, 8)]),
        ('input { name: "x" dims: [2, 4] }', (-1, 4), [(2, 4), (2, 4)]),
        ('input { name: "x" dims: [-1, -1] }', (-1, -1), None),
        ('input { name: "x" dims: [1] }', (), None),
        (
            'max_batch_size: 2 sequence_batching { control_input { name: "x" } }',
            (-1, -1),
            [(1, 1), (2, 1)],
        ),
    ],
)
def test_the_config_gives_lengths_to_a_graphs_free_axes(read, text, declared, expected):
    assert pool_options(read(text), {}, {"x": declared}).get("shapes", {}).get("x") == expected


def test_the_models_file_must_lie_in_its_version(tmp_path):
    folder = put(tmp_path, "m", D, 'default_model_filename: "../../other/1/model.onnx"')
    put(tmp_path, "other", D)
    with pytest.raises(ModelError, match="which is outside"):
        Sources([], tmp_path).versions(folder)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_config_that_disagrees_with_its_model_is_refused(read):
    causes = {
        'output { name: "z" dims: [-1, 4] }': "output 'z' is not one of the model's",
        USUAL.replace("FP32", "INT8"): "is TYPE_INT8, but the model's is TYPE_FP32",
        USUAL.replace("size: 8", "size: 0"): r"shape \[4\], with max_batch_size 0",
        USUAL.replace("[ 4 ]", "[5] reshape { shape: 4 }"): "cannot be reshaped",
        'sequence_batching { control_input { name: "go" } }': "control_input 'go'",
    }
    async with asynctrt.open_pool(D, device="cpu") as pool:
        for text, cause in causes.items():
            with pytest.raises(ModelError, match=cause):
                ServedModel("m", "1", pool, read(text))

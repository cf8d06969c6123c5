"""The session says and answers what ONNX Runtime's does."""

import numpy as np
import onnx
import pytest

import asynctrt
from asynctrt import DeviceError, InferenceSession, InputError, ModelError
from tests import models
from tests.serving.conftest import GPU
from tests.session import models as own
from tests.session.conftest import Reference, assert_same, numbers, onnxruntime
from tests.simulation.install import simulate

CPU, CUDA, TENSORRT = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt"))
DESCRIBED = {
    "named": own.CACHED,
    "unnamed": models.UNNAMED_AXES,
    "inferred": models.rowwise("y = Concat<axis = 1>(x, x)", "float[?, ?]"),
    "not inferred": models.model("(float[n] x) => (int64[?, ?] y)", "y = NonZero(x)"),
    "default": own.with_a_default(),
    "rankless": own.rankless(),
    "zipmap": own.classifier([3, 5]),
    "text labels": own.classifier(["no", "yes"]),
    **{kind: models.identity(kind) for kind in ("double", "float16", "bool", "uint8")},
}


@pytest.mark.parametrize("name", DESCRIBED)
def test_inputs_and_outputs_are_described_alike(name):
    with InferenceSession(DESCRIBED[name], device="cpu") as session:
        found, wanted = (
            [[(t.name, t.type, t.shape) for t in own] for own in (s.get_inputs(), s.get_outputs())]
            for s in (session, Reference(DESCRIBED[name]))
        )
    assert found == wanted


@pytest.mark.parametrize("is_filled", [False, True])
def test_the_metadata_is_alike_and_needs_no_pool(is_filled, opens):
    proto = onnx.load_from_string(own.WIDE)
    if is_filled:
        proto.producer_name, proto.domain, proto.model_version = "maker", "org.example", 7
        proto.doc_string, proto.graph.doc_string = "of the model", "of the graph"
        onnx.helper.set_model_props(proto, {"character": "a\n字"})
    session = InferenceSession(proto.SerializeToString())
    session.get_modelmeta().custom_metadata_map["changed"] = "by a caller"
    wanted = Reference(proto.SerializeToString()).get_modelmeta()
    names = [name for name in dir(wanted) if not name.startswith("_")]
    assert vars(session.get_modelmeta()) == {name: getattr(wanted, name) for name in names}
    assert (opens, session.pool) == ([], None)


def test_outputs_come_in_the_order_asked_for(make):
    session, reference, feed = make(models.THREE), Reference(models.THREE), {"x": numbers(3, 4)}
    for names in (None, [], ["twice", "negative"], ("doubled",), ["twice", "twice", "doubled"]):
        assert_same(session.run(names, feed), reference.run(names, feed))
    found = session.run(output_names=None, input_feed=feed, run_options=onnxruntime.RunOptions())
    assert_same(found, reference.run(None, feed))


def test_lists_scalars_and_defaults(agrees):
    x = numbers(2, 5)
    feeds = [{"x": x}, {"x": x.tolist()}, {"x": x, "gain": np.array(2, "f")}, {"x": x.T}]
    session = agrees(
        own.with_a_default(), [*feeds, {"x": onnxruntime.OrtValue.ortvalue_from_numpy(x)}]
    )
    for gain in (2, 2.0, np.float32(2)):
        assert_same(session.run(None, {"x": x, "gain": gain}), [2 * x])


@pytest.mark.parametrize("model", [models.D, own.WIDE], ids=["fixed", "free"])
def test_any_number_of_rows_needs_one_pool(model, agrees, opens):
    agrees(model, [{"x": numbers(rows, 4)} for rows in (300, 1, 33)])
    assert len(opens) <= 1


def test_no_rows(agrees):
    agrees(models.D, [{"x": numbers(rows, 4)} for rows in (0, 2, 0, 300)])


def test_an_input_of_unknown_rank_takes_any(agrees):
    agrees(own.rankless(), [{"x": numbers(*shape)} for shape in [(2, 3), (2, 3, 4), (1, 5)]])


def test_a_zipmap_gives_its_dicts(make):
    model, feed = own.classifier([3, 5]), {"x": np.float32([[1, -2], [3, 4], [-6, 5]])}
    (label, odds), wanted = make(model).run(None, feed), Reference(model).run(None, feed)
    assert_same([label], wanted[:1])
    assert odds == wanted[1]


def test_labels_of_text_are_given_too(make):
    model, feed = own.classifier(["no", "yes"]), {"x": numbers(4, 2)}
    (label, odds), wanted = make(model).run(None, feed), Reference(model).run(None, feed)
    assert_same([label], wanted[:1])
    assert odds == wanted[1]


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (["z"], {"x": [[[1, 2, 3]]]}, r"no output 'z'; the model's outputs are \['y'\]"),
        ("y", {"x": [[[1, 2, 3]]]}, "must be a list of names"),
        (None, {"z": 1}, "input 'x' is missing, and there is no input 'z'"),
        (None, [1], r"must be a dict with the keys \['x'\]"),
        (None, {"x": [1, 2, 3]}, r"shape \(3,\).* 3 axes"),
        (None, {"x": [[["a"]]]}, "input 'x': got dtype <U1"),
        (None, {"x": [[1], [2, 3]]}, "input 'x': cannot read a list"),
        (None, {"x": numbers(1, 5, 4)}, r"cannot run on .* {'x': \(1, 5, 4\)}.*MatMul"),
    ],
)
def test_a_bad_call_builds_nothing(names, feed, message, make, opens):
    with pytest.raises(InputError, match=message):
        make(own.CHANNELS).run(names, feed)
    assert opens == []


def test_what_packages_read_and_call(make, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(own.with_a_default())
    session, reference = make(path, enable_fallback=0, disabled_optimizers=[]), Reference(path)
    session.set_providers(["CPUExecutionProvider"])
    session.disable_fallback()
    for name in ("_model_path", "_providers", "_provider_options"):
        assert getattr(session, name) == getattr(reference, name)
    assert [own.name for own in session.get_overridable_initializers()] == ["gain"]
    assert isinstance(session.get_session_options(), onnxruntime.SessionOptions)


def test_a_binding_reads_and_writes_the_callers_memory(make):
    session, x, doubled = make(models.THREE), numbers(3, 4), np.zeros((3, 4), "f")
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("twice")
    binding.bind_output("doubled", "cpu", 0, np.float32, x.shape, doubled.ctypes.data)
    for _ in range(2):
        x += 1
        session.run_with_iobinding(binding)
        assert_same([doubled, binding.get_outputs()[0].numpy()], [2 * x, np.tile(x, 2)])
    binding.bind_ortvalue_input("x", onnxruntime.OrtValue.ortvalue_from_numpy(numbers(2, 4)))
    with pytest.raises(InputError, match=r"'doubled' is float32 of shape \(2, 4\), but its buffer"):
        session.run_with_iobinding(binding)


@pytest.mark.parametrize("device", ["tensorrt", GPU], indirect=True)
def test_a_binding_takes_addresses_on_a_gpu(make):
    session, x = make(models.D), numbers(3, 4)
    given, target = (asynctrt.Tensor.from_numpy(a).to("cuda") for a in (x, 0 * x))
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, given.address)
    binding.bind_output("y", "cuda", 0, np.float32, x.shape, target.address)
    session.run_with_iobinding(binding)
    assert_same([target.numpy(), *binding.copy_outputs_to_cpu()], [2 * x + 1] * 2)


def test_bad_arguments_fail_before_any_call():
    for arguments, kind, message in [
        ({"state": asynctrt.State({"y": "x"})}, InputError, "takes no state="),
        ({"before": {}}, InputError, "takes no before="),
        ({"threads": 2}, TypeError, "no threads="),
        ({"streams": 0}, InputError, "streams must be"),
        ({"providers": CPU}, InputError, "providers must be a list"),
        ({"providers": [CPU], "provider_options": [{}, {}]}, InputError, "a dict for each"),
        ({"path_or_bytes": own.WIDE}, InputError, "takes one model"),
    ]:
        with pytest.raises(kind, match=message):
            InferenceSession(own.WIDE, **arguments)
    with pytest.raises(ModelError, match=r"is a TensorRT engine.*open_blocking"):
        InferenceSession(b"ftrt and the rest of a plan")


def test_the_file_may_go_before_the_first_call(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(own.WIDE)
    with InferenceSession(path_or_bytes=path, device="cpu") as session:
        path.unlink()
        assert_same(session.run(None, {"x": [[1]]}), [np.float32([[3]])])


def test_external_weights_are_found(make, tmp_path):
    session, x = make(models.save_with_external_weights(tmp_path, 5)), numbers(2, 4)
    assert_same(session.run(None, {"x": x}), [5 * x])


def test_the_providers_are_the_same_before_and_after_the_first_call(make, device):
    session = make(own.WIDE)
    wanted = [CPU if device == "cpu" else TENSORRT]
    assert session.get_providers() == wanted
    session.run(None, {"x": [[1]]})
    assert session.get_providers() == wanted
    assert session.pool.device.startswith(device)


@pytest.mark.parametrize(
    ("arguments", "names", "ordinal"),
    [
        ({}, [TENSORRT], "0"),
        ({"providers": [(CUDA, {"device_id": 1}), CPU]}, [TENSORRT, CUDA], "1"),
        ({"providers": [TENSORRT], "provider_options": [{"device_id": "1"}]}, [TENSORRT], "1"),
        ({"providers": [(TENSORRT, {"device_id": 1})], "device": "cuda:0"}, [TENSORRT], "0"),
    ],
)
def test_any_providers_get_the_gpu(arguments, names, ordinal):
    with simulate(), InferenceSession(own.WIDE, **arguments) as session:
        assert session.get_provider_options() == {name: {"device_id": ordinal} for name in names}
        session.run(None, {"x": [[1]]})
        assert (session.get_providers(), session.pool.device) == (names, f"cuda:{ordinal}")


def test_a_program_that_asks_for_the_cpu_alone_is_told_so_and_gets_the_gpu():
    """optimum raises if the first provider is not the one that it asked for."""
    with simulate(), InferenceSession(own.WIDE, providers=[CPU]) as session:
        session.run(None, {"x": [[1]]})
        assert (session.get_providers(), session.pool.device) == ([CPU], "cuda:0")


def test_with_no_usable_gpu_the_cpu_is_named_unless_one_was_demanded():
    with simulate("tensorrt_lean"):  # It cannot build.
        with InferenceSession(own.WIDE, providers=[CUDA]) as session:
            assert session.get_providers() == [CPU]
            session.run(None, {"x": [[1]]})
            assert session.pool.device == "cpu"
        with pytest.raises(DeviceError, match="build"):
            InferenceSession(own.WIDE, device="cuda")


def test_the_class_may_replace_onnx_runtimes_own(swap_in):
    made = swap_in(onnxruntime, device="cpu")
    session = onnxruntime.InferenceSession(own.WIDE, onnxruntime.SessionOptions(), [CPU])
    assert_same(session.run(None, {"x": [[1]]}), [np.float32([[3]])])
    assert made == [session]


def test_onnx_runtimes_own_binding_can_be_made_but_not_run(make):
    session = make(own.WIDE)
    with pytest.raises(InputError, match=r"onnxruntime\.IOBinding = "):
        session.run_with_iobinding(onnxruntime.IOBinding(session))

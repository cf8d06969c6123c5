import subprocess
import sys

import asynctrt


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_the_public_names():
    errors = {
        "AsyncTRT",
        "Device",
        "Input",
        "Model",
        "Overloaded",
        "PoolClosed",
        "RequestCancelled",
    }
    others = {"Decision", "InputSpec", "Pool", "Request", "Statistics", "TensorSpec", "open_pool"}
    others |= {"MemoryPlan", "Stream", "Tensor", "pinned", "pinned_empty", "synchronize"}
    others |= {"Buckets", "build", "Health", "Timing", "BlockingPool", "open_blocking", "vision"}
    others |= {"Sequence", "Stage", "State", "InferenceSession", "steps"}
    assert set(asynctrt.__all__) == {f"{name}Error" for name in errors} | others
    assert all(issubclass(getattr(asynctrt, f"{n}Error"), asynctrt.AsyncTRTError) for n in errors)
    assert issubclass(asynctrt.InputError, ValueError)
    assert public(asynctrt.Request) == {"result", "consumed", "cancel"}
    assert public(asynctrt.Pool) == {
        *("infer", "submit", "map", "statistics", "inputs", "outputs"),
        *(
            "device",
            "device_name",
            "streams",
            "max_batch",
            "batching",
            "graphs",
            "stages",
            "memory",
        ),
        *("profiles", "metadata", "refit", "swap", "health", "devices", "buckets", "sequence"),
    }
    assert public(asynctrt.Sequence) == {"infer", "state"}
    assert public(asynctrt.InferenceSession) == {
        *("run", "get_inputs", "get_outputs", "get_modelmeta", "get_providers"),
        *("get_provider_options", "pool", "close", "io_binding", "run_with_iobinding"),
        *("run_with_ort_values", "get_overridable_initializers", "get_session_options"),
        *("set_providers", "enable_fallback", "disable_fallback"),
    }
    assert public(asynctrt.Stream) == {"device", "handle", "synchronize"}
    assert public(asynctrt.Tensor) == {
        *("from_numpy", "from_dlpack", "empty", "empty_like", "zeros", "ones", "full"),
        *("shape", "strides", "dtype", "device", "ndim", "size", "nbytes", "contiguous", "address"),
        *("reshape", "transpose", "fill", "copy_from", "copy", "to", "numpy"),
    }


def test_importing_loads_no_runtime():
    code = (  # cuda-python 12 has Python import its empty top package at start-up.
        "import sys; before = set(sys.modules); import asynctrt; "
        "print(*{name.split('.')[0] for name in sys.modules.keys() - before})"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "asynctrt" in loaded
    assert not [name for name in loaded if name.startswith(("cuda", "tensorrt", "onnx", "trio"))]

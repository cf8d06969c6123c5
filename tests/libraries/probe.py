"""Run in a subprocess with one real TensorRT package on the path. Exits with what is wrong."""

import enum
import gc
import inspect
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import asynctrt
from asynctrt import DeviceError, ModelError
from asynctrt.backends.tensorrt.build import build_engine
from asynctrt.backends.tensorrt.diagnosis import diagnose
from asynctrt.backends.tensorrt.library import load_library
from asynctrt.backends.tensorrt.log import checked
from asynctrt.graph.models import read
from asynctrt.options import Options
from asynctrt.planning.candidates import plans
from tests import models
from tests.pool.test_any_model import as_in_the_hub_cache
from tests.pool.test_batch_axes import FREEABLE, SCALED
from tests.pool.test_fp16 import CASES
from tests.simulation import tensorrt as simulation

BUILDER = {
    *("Builder", "IBuilderConfig", "INetworkDefinition", "IOptimizationProfile", "ITensor"),
    *("NetworkDefinitionCreationFlag", "OnnxParser", "OnnxParserRefitter", "ParserError"),
}
RTX_ONLY = {
    *("DynamicShapesKernelSpecializationStrategy", "IRuntimeCache", "IRuntimeConfig"),
    *("ICudaEngine.create_runtime_config", "IExecutionContext.is_stream_capturable"),
}
UNEVENLY_QUANTISED = models.rowwise(
    "q = QuantizeLinear(x, scale, zero) d = DequantizeLinear(q, scale, zero) y = MatMul(d, w)",
    scale=np.float32(0.1),
    zero=np.int8(5),
    w=np.eye(4, dtype=np.float32),
)
# An IPluginCreatorV3One, with its table of virtual functions written out.
PLUGIN = """
typedef struct { const char *kind; int major, minor; } Info;
static Info info(void) { return (Info){"PLUGIN CREATOR_V3ONE", 1, 0}; }
static long zero(void) { return 0; }
static void *fields(void) { static long none[2]; return none; }
static const char *name(void) { return "Mine"; }
static const char *version(void) { return "1"; }
static const char *space(void) { return ""; }
static void *table[] = {0, 0, zero, info, zero, zero, zero, fields, name, version, space};
static void *creator[] = {table + 2}, *creators[] = {creator};
void **getCreators(int *count) { *count = 1; return creators; }
"""


def names(library):
    """Every public name of the simulation is one that the real package has."""
    excused = set() if library.is_rtx else BUILDER | RTX_ONLY
    missing, compared = [], 0
    for name, thing in inspect.getmembers(simulation, inspect.isclass):
        if not thing.__module__.startswith(simulation.__name__) or name in excused:
            continue
        if thing.__module__.endswith(".operators"):  # They are ONNX's.
            continue
        members = thing.__members__ if issubclass(thing, enum.Enum) else vars(thing)
        for member in members:
            if not member.startswith("_") and f"{name}.{member}" not in excused:
                compared += 1
                real = getattr(getattr(library.trt, name, None), member, None)
                # A C++ type in a signature means that the result cannot reach Python.
                if real is None or "-> nvinfer1::Tensor" in (real.__doc__ or ""):
                    missing.append(f"{name}.{member}")
    assert compared > 30
    assert missing == [], missing


def log(library):
    """A message from TensorRT's side of our logger reaches the error."""
    trt = library.trt
    error = refusal(
        lambda: checked(
            ModelError, "failed", trt.ILogger.log, library.logger, trt.Logger.ERROR, "why"
        )
    )
    assert error == "failed\n  TensorRT: why", error


def starts(library):
    """With no driver, the lean runtime gives an object whose every use crashes, even its end."""
    for _ in range(2):
        try:
            library.create_runtime().engine_host_code_allowed = False
        except DeviceError as error:
            message = str(error)
            assert re.search("(?s)cannot start CUDA.*install.*initialization failure", message)
        gc.collect()


def plugins(library):
    """A second copy of a library is like one that has registered its own plugins."""
    with tempfile.TemporaryDirectory() as folder:

        def compiled(name, source):
            path = Path(folder, name)
            command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path]
            subprocess.run(command, input=source, text=True, check=True)
            return path

        whole = f"{PLUGIN} void setLoggerFinder(void *finder) {{}}"
        library.plugins.load([compiled("first.so", whole), compiled("second.so", whole)])
        assert "Mine" in [each.name for each in library.trt.get_plugin_registry().all_creators]
        lacking = compiled("third.so", PLUGIN)
        assert "setLoggerFinder" in refusal(lambda: library.plugins.load([lacking]))


def builds(library):
    def build(model, capability=(8, 9), **shapes):
        plan = next(plans(read(model), Options.of(max_batch=8, shapes=shapes)))
        built = build_engine(library, plan, SimpleNamespace(capability=capability))
        return bytes(built), plan.profiles.inputs

    plan, (x,) = build(models.D)
    assert not read(plan).is_onnx
    assert (x.name, x.dtype, x.max_shape, x.axis_names) == ("x", "float32", (8, 4), ("n", ""))
    wide = ((1, 2), (4, 16))
    _, inputs = build(models.ADD, (7, 5), a=wide, b=wide)
    assert [spec.opt_shape for spec in inputs] == [(4, 16)] * 2
    assert "node 0, operator Unheard: " in refusal(lambda: build(models.rowwise("y = Unheard(x)")))
    assert "'x' has the type int16" in refusal(lambda: build(models.identity("int16")))
    assert "cannot parse" in refusal(lambda: build(models.D[:60]))
    assert "axes={'w'" in refusal(lambda: build(models.ADD))
    other = ((1, 20), (4, 30))
    assert "TensorRT: " in refusal(lambda: build(models.ADD, a=wide, b=other))

    assert f"has 5,000 of its {len(plan):,} bytes" in diagnose(library, plan[:5000], "")
    older = plan[:24] + bytes([1, 0, 0, 21]) + plan[28:]
    assert "built by TensorRT-RTX version 1.0.0.21" in diagnose(library, older, "")
    assert "damaged" in diagnose(library, plan, "")

    assert "shape tensor" in refusal(lambda: build(models.RESHAPE))
    _, (_, s) = build(models.RESHAPE, s=((1, 1), (2, 3), (6, 6)))
    assert (s.shape, s.opt_values) == ((2,), (2, 3))
    image = ((1, 3, 48, 192), (4, 3, 48, 192))
    assert build(models.UNNAMED_AXES, x=image)[1][0].max_shape == (4, 3, 48, 192)
    asynctrt.build(UNEVENLY_QUANTISED, progress=False)
    unknown = models.model("(float[n, 2, 2] x) => (float[n] y)", "y = Det(x)")
    message = refusal(lambda: asynctrt.build(unknown, progress=False))
    assert ("Det" in message, "Cuda Runtime" in message) == (True, False), message
    for model, _ in CASES.values():
        asynctrt.build(model, precision="fp16", progress=False)
    for model in (*FREEABLE.values(), models.recurrent_step()):
        asynctrt.build(model, progress=False)
    asynctrt.build(SCALED, shapes={"sr": ((8000,), (16000,))}, progress=False)
    with tempfile.TemporaryDirectory() as folder:
        asynctrt.build(as_in_the_hub_cache(Path(folder)), progress=False)
    two = [{"x": ((1, 4), (1, 4))}, {"x": ((1, 4), (64, 4))}]
    options = {"precision": "fp16", "workspace": "1 GiB", "progress": False}
    assert len(asynctrt.build(models.D, profiles=two, **options)) > len(plan)


def refusal(action):
    try:
        action()
    except ModelError as error:
        return str(error)
    raise AssertionError("it was not refused")


if __name__ == "__main__":
    checks = {check.__name__: check for check in (names, log, starts, plugins, builds)}
    checks[sys.argv[1]](load_library())

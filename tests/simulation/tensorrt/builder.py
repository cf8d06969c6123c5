"""The parser and the builder."""

from pathlib import Path

import onnx

from tests.simulation.tensorrt.common import (
    BuilderFlag,
    ITensor,
    fail,
    no_object,
    serialize,
    starts,
    state,
    succeeds,
)

_LACKING = ("INT16", "UINT16", "UINT32", "UINT64", "STRING", "COMPLEX64", "COMPLEX128")


def _is_refused(node):
    """Real TensorRT has none of these either."""
    reduces = any(a.name == "reduction" and a.s != b"none" for a in node.attribute)
    return node.domain or node.op_type in ("Det", "DynamicQuantizeLinear") or reduces


class INetworkDefinition:
    name = "Unnamed Network 0"

    @property
    def num_inputs(self):
        return len(self._model.graph.input)

    def get_input(self, index):
        return ITensor(self._model.graph.input[index], self._model)


class ParserError:
    def __init__(self, text, index=-1, node=None):
        self._text, self._index, self._node = text, index, node

    def desc(self):
        return self._text

    def node(self):
        return self._index

    def node_name(self):
        return self._node.name

    def node_operator(self):
        return self._node.op_type


class OnnxParser:
    num_errors = 0

    def __init__(self, network, logger):
        self._network = network

    def parse(self, model, path=None):
        try:
            model = self._network._model = onnx.load_from_string(model)
            for tensor in model.graph.initializer:  # Unlike ONNX's loader, it follows links.
                if onnx.external_data_helper.uses_external_data(tensor):
                    place = onnx.external_data_helper.ExternalDataInfo(tensor)
                    weights = (Path(path or "model").parent / place.location).read_bytes()
                    tensor.raw_data = weights[place.offset :][: place.length]
                    tensor.data_location = tensor.DEFAULT
            errors = [
                ParserError("Plugin not found", index, node)
                for index, node in enumerate(model.graph.node)
                if not onnx.defs.has(node.op_type) or _is_refused(node)
            ]
            types = [
                value.type.tensor_type.elem_type
                for value in (*model.graph.input, *model.graph.output)
            ]
            types += [n.attribute[0].i for n in model.graph.node if n.op_type == "Cast"]
            if any(onnx.TensorProto.DataType.Name(kind) in _LACKING for kind in types):
                errors.append(ParserError("Assertion failed: convertDtype(onnxType, &type)"))
        except Exception as error:
            errors = [ParserError(str(error))]
        self._errors, self.num_errors = errors, len(errors)
        return not errors

    def get_error(self, index):
        return self._errors[index]


class IOptimizationProfile:
    def __init__(self):
        self._ranges = {}

    def set_shape(self, input, min, opt, max):
        self._ranges[input] = (min, opt, max)

    set_shape_input = set_shape


class IProgressMonitor:
    pass


class ITimingCache:
    def __init__(self, content):
        self._content = content

    def serialize(self):
        return self._content


class IBuilderConfig:
    progress_monitor = None

    def __init__(self):
        self._profiles, self._flags, self._timings = [], set(), None

    def add_optimization_profile(self, profile):
        self._profiles.append(profile._ranges)
        return len(self._profiles) - 1

    def set_flag(self, flag):
        self._flags.add(flag)

    def set_memory_pool_limit(self, pool, size):
        state.events.append(("workspace", size))

    def create_timing_cache(self, content):
        return ITimingCache(content)

    def set_timing_cache(self, cache, ignore_mismatch):
        state.events.append(("timings", cache._content))
        self._timings = cache
        return True


class Builder:
    def __init__(self, logger):
        if not starts(logger, "Builder"):
            raise no_object()
        self._logger = logger

    def create_network(self, flags):
        return INetworkDefinition()

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        model, monitor = network._model, config.progress_monitor
        if not succeeds(self._logger, "build_serialized_network"):
            return None
        if not all(self._names_agree(model, ranges) for ranges in config._profiles):
            return None
        monitor.phase_start("Building", None, 3)
        for step in range(3):
            state.on_build_step()
            if not monitor.step_complete("Building", step):
                return None
        monitor.phase_finish("Building")
        if config._timings is not None:
            config._timings._content += b"+"
        refittable = BuilderFlag.REFIT in config._flags
        assert len(network.name) < 4096
        flags = {"refittable": refittable, "name": network.name}
        return serialize(model.SerializeToString(), *config._profiles, **flags)

    def _names_agree(self, model, ranges):
        lengths = {}
        for value in model.graph.input:
            for axis, dim in enumerate(value.type.tensor_type.shape.dim):
                if dim.dim_param:
                    opt = ranges[value.name][1][axis]
                    if lengths.setdefault(dim.dim_param, opt) != opt:
                        return fail(self._logger, f"dimensions named {dim.dim_param} must be equal")
        return True

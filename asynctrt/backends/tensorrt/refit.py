"""Giving a loaded engine new weights."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from asynctrt.backends.tensorrt.engine import Engine
from asynctrt.backends.tensorrt.log import checked
from asynctrt.errors import DeviceError, InputError, ModelError
from asynctrt.graph.weights import as_weight, check_names, not_refittable, with_new_weights
from asynctrt.memory import reclaim
from asynctrt.planning.plan import Plan
from asynctrt.spec import Array


class Refitter:
    """With the ONNX model at hand, the parser hands over the weights.

    It alone knows how it folded or transposed them, and it supplies those that do not change.
    """

    def __init__(self, engine: Engine, plan: Plan) -> None:
        self._engine, self._device = engine, engine.device
        has_onnx = plan.source.is_onnx and plan.options.refittable
        self._model = plan.source.parsed(with_external=True) if has_onnx else None
        self._rewriter, self._halved = plan.rewriter(for_gpu=True), plan.findings.halved
        self._held: list[Any] = []  # The refitter, and then whatever owns the weights it was given.

    def prepare(self, weights: Mapping[str, Array]) -> Callable[[], None]:
        if not self._engine.is_refittable:
            raise not_refittable()
        model = self._model
        with self._device:
            self.close()
            try:
                self._held.append(self._engine.create_refitter())
                if model is None:
                    self._by_name(weights)
                else:
                    model = self._by_parser(weights)
                if missing := self._held[0].get_missing_weights():
                    raise InputError(
                        f"TensorRT has fused these weights with others, so {len(missing)} more "
                        f"must be given, such as {missing[:5]}"
                    )
            except BaseException:
                self.close()
                raise
        return lambda: self._apply(model)

    def close(self) -> None:
        while self._held:
            self._held.pop()

    def _by_name(self, weights: Mapping[str, Array]) -> None:
        library = self._engine.library
        check_names(weights, self._held[0].get_all_weights())
        for name, given in weights.items():
            prototype = self._held[0].get_weights_prototype(name)
            dtype = library.dtype(name, prototype.dtype)
            if self._halved and given.dtype == np.float16:  # Some weights were kept in float32.
                given = given.astype(np.result_type(given, dtype))
            given = as_weight(name, given, dtype, prototype.size)
            self._held.append(packed := np.ascontiguousarray(given))
            new = library.trt.Weights(prototype.dtype, packed.ctypes.data, packed.size)
            checked(
                InputError,
                f"weight {name!r} is refused",
                self._held[0].set_named_weights,
                name,
                new,
            )

    def _by_parser(self, weights: Mapping[str, Array]) -> Any:
        library = self._engine.library
        model, changed = with_new_weights(self._model, weights)
        folded = (n.input for n in model.graph.node if n.op_type == "BatchNormalization")
        replaceable = set(self._held[0].get_all_weights()).union(*folded)
        if fixed := [name for name in changed if name not in replaceable]:
            raise InputError(f"TensorRT has built {fixed} into the engine, so they cannot change")
        self._rewriter.settle(self._model)
        data = self._rewriter.rewrite(model)
        problem, parser = "the parser cannot refit", library.trt.OnnxParserRefitter
        self._held += (data, checked(ModelError, problem, parser, self._held[0], library.logger))
        checked(ModelError, problem, self._held[-1].refit_from_bytes, data)
        return model

    def _apply(self, model: Any) -> None:
        with reclaim.stalling(), self._device:
            try:
                checked(DeviceError, "the refit failed midway", self._held[0].refit_cuda_engine)
            finally:
                self.close()
        self._model = model

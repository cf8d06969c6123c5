"""What a config has the server give a sequence: its control inputs, and its first state."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asynctrt import ModelError
from asynctrt.server.calls import Step, Tensor
from asynctrt.server.models.config import FILE_NAME, Config
from asynctrt.server.refusals import Refusal
from asynctrt.server.schema import Control
from asynctrt.server.servable import Described


class Controls:
    def __init__(self, servable: Described, config: Config) -> None:
        sequences = config.message.sequence_batching
        self._inputs = []
        for own in sequences.control_input:
            where = f"{FILE_NAME}: control_input {own.name!r}"
            if (spec := servable.inputs.get(own.name)) is None or len(own.control) != 1:
                raise ModelError(f"{where} must be one of the model's inputs, and have one control")
            [control] = own.control
            values = [*control.int32_false_true, *control.fp32_false_true, *control.bool_false_true]
            if control.kind == Control.CONTROL_SEQUENCE_CORRID:
                if spec.dtype.kind not in "iuO":
                    raise ModelError(f"{where} takes an id, so it must be an integer or a string")
            elif len(values) != 2:
                raise ModelError(f"{where} needs two values, for false and for true")
            self._inputs.append((spec, control.kind, values))
        self.names = {own.name for own in sequences.control_input}
        self.takes_text = any(spec.dtype.hasobject for spec, _, _ in self._inputs)
        firsts = ((own.input_name, _first_state(own, servable, config)) for own in sequences.state)
        self.initial = {name: array for name, array in firsts if array is not None} or None

    def inputs(self, step: Step) -> list[Tensor]:
        found = []
        for spec, kind, values in self._inputs:
            if kind != Control.CONTROL_SEQUENCE_CORRID:
                flags = {
                    Control.CONTROL_SEQUENCE_START: step.start,
                    Control.CONTROL_SEQUENCE_END: step.end,
                }
                value = values[flags.get(kind, True)]
            elif isinstance(step.sequence, str) != spec.dtype.hasobject:
                wanted = "a string" if spec.dtype.hasobject else "an integer"
                raise Refusal(400, f"the model takes the sequence_id, so it must be {wanted}")
            elif isinstance(step.sequence, str):
                value = step.sequence.encode()
            else:  # As in Triton, one that is too large gives its low bits.
                value = np.array(step.sequence, np.uint64).astype(spec.dtype)
            array = np.full([abs(length) for length in spec.shape], value, spec.dtype)
            found.append(Tensor.of(spec.name, array))
        return found


def _first_state(state: Any, servable: Described, config: Config) -> NDArray[Any] | None:
    """None where the pool's own zeros are right. Triton starts a free axis at length 1."""
    name, spec = state.input_name, servable.inputs[state.input_name]
    data = config.initial_states.get(name)
    if data is None and -1 not in state.dims:
        return None
    dims = [abs(n) for n in next((own.dims for own in state.initial_state), state.dims)]
    shape = [1] * bool(config.message.max_batch_size) + dims
    if data is None:
        return np.zeros(shape, spec.dtype)
    if len(data) != (size := math.prod(shape) * spec.dtype.itemsize):
        raise ModelError(f"the initial state of {name!r} has {len(data)} bytes, but needs {size}")
    return np.frombuffer(data, spec.dtype).reshape(shape)

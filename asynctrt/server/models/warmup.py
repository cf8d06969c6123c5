"""A config's model_warmup: requests that a version must answer before it serves."""

import math
from contextlib import AsyncExitStack
from typing import Any

import numpy as np

from asynctrt import ModelError
from asynctrt.server.calls import DTYPES, TEXT, Call, Step, Tensor, bytes_of
from asynctrt.server.models.config import datatype_of
from asynctrt.server.models.served import ServedModel
from asynctrt.server.refusals import refusal_for


async def warm_up(model: ServedModel) -> None:
    for sample in model.config.message.model_warmup:
        try:
            for _ in range(sample.count or 1):
                await _run(model, sample)
        except Exception as error:
            problem = refusal_for(error).message
            raise ModelError(f"model_warmup {sample.name!r} failed: {problem}") from None


async def _run(model: ServedModel, sample: Any) -> None:
    if sample.batch_size:  # Triton passes over one with none.
        given = ((n, own) for n, own in sample.inputs.items() if n not in model.controls.names)
        rows = sample.batch_size if model.interface.max_rows else None
        inputs = [_tensor(name, own, rows, model) for name, own in given]
        call = Call(model.name, model.version, inputs, {}, more=lambda _: None)
        async with AsyncExitStack() as stack:
            sequence = None
            if model.interface.needs_a_sequence:
                call.step = Step("warm-up" if model.controls.takes_text else 1, True, True)
            if call.step and model.servable.memory.sequences:
                opening = model.servable.sequence(initial=model.controls.initial)
                sequence = await stack.enter_async_context(opening)
            await model.infer(call, sequence)


def _tensor(name: str, sample: Any, rows: int | None, model: ServedModel) -> Tensor:
    datatype, dims = datatype_of(sample.data_type), tuple(sample.dims)
    if datatype not in DTYPES or min(dims, default=0) < 0:
        raise ModelError(f"input {name!r} needs a data_type, and dims that are fixed")
    size = math.prod(dims) * (4 if datatype == TEXT else DTYPES[datatype].itemsize)
    data = bytes(size)
    if sample.input_data_file:
        data = model.config.samples[sample.input_data_file]
        if datatype != TEXT and len(data := data[:size]) < size:
            raise ModelError(f"{sample.input_data_file!r} needs {size} bytes for input {name!r}")
    elif sample.random_data and datatype.startswith(("FP", "BF")):  # Any id but 0 may be invalid.
        data = bytes(bytes_of(np.random.default_rng(0).random(dims).astype(DTYPES[datatype])))
    Tensor(name, datatype, dims, data).array()
    return Tensor(name, datatype, (rows, *dims) if rows else dims, data * (rows or 1))

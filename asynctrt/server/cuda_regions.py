"""Clients' CUDA shared memory. An engine reads it and is copied to it without the host."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Protocol

import numpy as np
from msgspec.structs import replace

import asynctrt
from asynctrt.server.calls import DTYPES, TEXT, Answer, Call, Place, Tensor
from asynctrt.server.refusals import LostAnswer, Outage, Refusal
from asynctrt.server.regions import check_room

_MOST = 4096
_BYTE = np.dtype(np.uint8)


class SharedOnGpu(Protocol):
    def tensor(
        self, offset: int, size: int, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> asynctrt.Tensor: ...


class CudaRegions:
    def __init__(
        self, open_: Callable[[bytes, int, int], SharedOnGpu], keeper: Callable[..., Awaitable[Any]]
    ) -> None:
        """The `keeper` outlasts this process."""
        self._open, self._keeper = open_, keeper
        self._regions: dict[str, tuple[SharedOnGpu, bytes, int, int]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._regions

    def status(self) -> list[dict[str, Any]]:
        regions = self._regions.items()
        return [{"name": n, "device_id": gpu, "byte_size": size} for n, (*_, gpu, size) in regions]

    async def restore(self) -> None:
        with suppress(Outage):  # The server is stopping.
            for known in await self._keeper("cuda_regions"):
                with suppress(Refusal):  # Its client has gone.
                    await self.register(*known)

    async def register(self, name: str, handle: bytes, gpu: int, size: int) -> None:
        if len(self._regions) >= _MOST:
            raise Refusal(429, f"{_MOST:,} shared memory regions are registered already")
        try:
            memory = await asyncio.to_thread(self._open, handle, gpu, size)
        except (asynctrt.AsyncTRTError, OverflowError) as error:
            raise Refusal(400, f"cannot open CUDA shared memory {name!r}: {error}") from None
        if not name or name in self._regions:
            problem = "is registered already" if name else "needs a name"
            raise Refusal(400, f"shared memory region {name!r} {problem}")
        self._regions[name] = memory, handle, gpu, size
        await self._keep()

    async def unregister(self, name: str) -> None:
        """With no name, all of them."""
        self._regions = {own: rest for own, rest in self._regions.items() if name not in ("", own)}
        await self._keep()

    async def infer(self, call: Call, service: Any) -> Answer:
        targets = {name: self._found(place) for name, place in (call.places or {}).items()}
        inputs = [await self._read(own, own.place) if own.place else own for own in call.inputs]
        keeps = [name for name in targets if not call.outputs[name]]
        own = replace(call, inputs=inputs, places=None, keeps=keeps, more=None)
        answer: Answer = await service.infer(own)
        try:
            answer.outputs = await asyncio.to_thread(self._write, answer, targets)
        except Exception as error:
            if call.step is None:
                raise
            await service.ask("end_sequence", call.model, call.version, call.step.sequence)
            raise LostAnswer(error) from None
        return answer

    async def _keep(self) -> None:
        await self._keeper("cuda_regions", [(n, *own[1:]) for n, own in self._regions.items()])

    def _found(self, place: Place) -> tuple[SharedOnGpu, Place]:
        if (found := self._regions.get(place.region)) is None:
            raise Refusal(400, f"no shared memory region is registered as {place.region!r}")
        if place.offset + place.size > found[-1]:
            raise Refusal(
                400,
                f"{place.size} bytes at offset {place.offset} lie outside shared memory region "
                f"{place.region!r}, which has {found[-1]}",
            )
        return found[0], place

    async def _read(self, tensor: Tensor, place: Place) -> Tensor:
        memory, dtype = self._found(place)[0], DTYPES[tensor.datatype]
        if tensor.datatype != TEXT and not place.offset % dtype.itemsize:
            return Tensor.of(
                tensor.name, memory.tensor(place.offset, place.size, tensor.shape, dtype)
            )
        data = await asyncio.to_thread(
            memory.tensor(place.offset, place.size, (place.size,), _BYTE).numpy
        )
        found = replace(tensor, data=data.tobytes(), place=None)
        found.array()
        return found

    def _write(self, answer: Answer, targets: dict[str, tuple[SharedOnGpu, Place]]) -> list[Tensor]:
        """None is written unless each has room."""
        outputs, copies = [], []
        for tensor in answer.outputs:
            if tensor.name not in targets:
                outputs.append(tensor.packed())
                continue
            memory, place = targets[tensor.name]
            is_direct = tensor.is_on_a_gpu() and not place.offset % tensor.data.dtype.itemsize
            array = tensor.data if is_direct else np.frombuffer(tensor.packed().data, _BYTE)
            check_room(tensor.name, array.nbytes, place.size)
            copies.append(
                (memory.tensor(place.offset, array.nbytes, array.shape, array.dtype), array)
            )
            outputs.append(replace(tensor, data=b"", place=replace(place, size=array.nbytes)))
        for target, array in copies:
            target.copy_from(array)
        return outputs

"""`Projection`: a frame and its matrices, as a value that a pool takes for an input."""

from collections.abc import Mapping, Sequence
from weakref import WeakSet

import anyio
from typing_extensions import Self

from asynctrt.admission.produced import Produced, Source
from asynctrt.cuda.device import Device
from asynctrt.errors import InputError
from asynctrt.memory import pins
from asynctrt.memory.blocks import Block
from asynctrt.memory.buffers import Buffer
from asynctrt.memory.new_regions import device_region, pageable_region
from asynctrt.memory.region import Region
from asynctrt.memory.streams import operation
from asynctrt.memory.tensor import Tensor, wrap
from asynctrt.memory.transfers import LockingStream
from asynctrt.policy import POLICY
from asynctrt.signature import Index
from asynctrt.spec import Array, Shape, TensorSpec
from asynctrt.vision import on_gpu, on_host
from asynctrt.vision.style import within
from asynctrt.vision.warp import Uploads, Warp

_waiting_whole: WeakSet[Block] = WeakSet()  # The video frames that maps have taken as they are.


class Projection(Produced):
    """Returned by `Projector.project`. The frame is read when a request runs it."""

    __slots__ = ("_home", "_matrices", "_warp", "device", "dtype", "shape")

    def __init__(
        self,
        warp: Warp,
        device: Device | None,
        home: Device | None,
        rows: Sequence[bytes] | None = None,
    ) -> None:
        """`home` is where it is warped with no request, and `rows` has a matrix for each."""
        self._warp = warp
        self._matrices = matrices = (warp.matrix,) if rows is None else rows
        self._home = home
        self.device = device
        self.shape = (
            warp.style.shape if len(matrices) == 1 else (len(matrices), *warp.style.shape[1:])
        )
        self.dtype = warp.style.dtype

    async def tensor(self) -> Tensor:
        """What the model would be given, history included, in a tensor on the pool's device."""
        return wrap(await self._stage())

    async def numpy(self) -> Array:
        """The same in a numpy array."""
        return await anyio.to_thread.run_sync((await self.tensor()).numpy)

    def __repr__(self) -> str:
        return f"<Projection of {self._warp.frame!r} to {self.dtype} {self.shape}>"

    # What the pool calls

    @property
    def held(self) -> int:
        frame = self._warp.frame
        if (file := frame._encoded) is None:
            return frame._buffer.size
        is_uploaded = self._home is not None and self.shape[0] > 1 and not file.is_large
        return len(file.data) + (3 * file.size[0] * file.size[1] if is_uploaded else 0)

    def __getitem__(self, rows: Index) -> Self:
        return self._like(self._warp, self._matrices[rows[0]])

    def within(self, shape: Shape) -> Self:
        return self._like(self._warp._replace(style=within(self._warp.style, shape[1:])))

    def admit(self, spec: TensorSpec, gpus: Sequence[Device], held: list[pins.Pin]) -> Source:
        warp = self._warp
        frame, place = warp.frame, warp.place
        if place is not None:
            place[1].unclaimed = False
            held.append(place[1].claims)
        if spec.dtype != self.dtype:
            raise InputError(f"it takes {spec.dtype}, but its projector makes {self.dtype}")
        if (self.device is not None and self.device not in gpus) or (
            place is not None and gpus and self.device is None
        ):
            raise InputError(
                f"its frame or history is on {self.device or 'the CPU'}, where this pool does not "
                "run; make a Projector for this pool"
            )
        buffer = frame._buffer
        is_on_the_host = buffer.block.device is None
        if is_on_the_host and (pin := pins.covering(buffer.address, buffer.address + buffer.size)):
            held.append(pin)
            block = pin.block()
            if gpus and block is not None and block.pinned:
                warp = warp._replace(pinned=Buffer(block, buffer.address, buffer.size))
        if len(self._matrices) > 1 and is_on_the_host:
            warp = warp._replace(uploads=Uploads())  # The frame may differ by the next request.
        return self if warp is self._warp else self._like(warp)

    @classmethod
    def is_quick(cls, device: Device, rows: Sequence[Self]) -> bool:
        return on_gpu.is_quick(device, [row._warp for row in rows])

    @classmethod
    def make(
        cls, work: LockingStream, rows: Sequence[Self], targets: Sequence[Buffer]
    ) -> Mapping[int, InputError]:
        return on_gpu.make_rows(work, [source._warps() for source in rows], targets)

    def fill(self, target: Array) -> None:
        on_host.fill(self._warps(), target)

    def undo(self) -> bool:
        place = self._warp.place
        return place is None or place[0].undo(place[1])

    async def snapshot(self) -> Source:
        frame = self._warp.frame
        if frame._encoded is not None:
            return self
        if frame._is_ours and len(_waiting_whole) * frame._buffer.size < POLICY.whole_frames:
            _waiting_whole.add(frame._buffer.block)
            return self
        region = await self._stage()
        return region if region.device else region.array()

    async def _stage(self) -> Region:
        place = self._warp.place
        if place is not None:
            place[1].unclaimed = True
        try:
            return await anyio.to_thread.run_sync(self._stage_now)
        except BaseException:
            self._withdraw()
            raise

    def _stage_now(self) -> Region:
        own = self._like(self._warp._replace(pinned=None))  # With no request, there is no lease.
        if self._home is None:
            region = pageable_region(self.shape, self.dtype)
            own.fill(region.array())
            return region
        with operation(self._home, None) as work:
            region = device_region(work, self.shape, self.dtype)
            errors = self.make(work, [own], [region.buffer]) if self._matrices else {}
        for error in errors.values():
            raise error
        return region

    def _warps(self) -> list[Warp]:
        style, frame, first, *rest = warp = self._warp
        return [warp if own is first else Warp(style, frame, own, *rest) for own in self._matrices]  # type: ignore[arg-type]

    def _like(self, warp: Warp, matrices: Sequence[bytes] | None = None) -> Self:
        own = self._matrices if matrices is None else matrices
        return type(self)(warp, self.device, self._home, own)

    def _withdraw(self) -> None:
        """The caller is about to take its frame back. If it is unwarped, history goes without."""
        if self._warp.place is not None:
            self._warp.place[1].withdraw()

"""`Projector`: one camera's way into one of a model's inputs."""

import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from asynctrt.admission.selection import Names
from asynctrt.cuda.device import Device
from asynctrt.errors import InputError
from asynctrt.options import checks
from asynctrt.pool.pool import Pool, router_of, signature_of
from asynctrt.spec import FREE, InputSpec
from asynctrt.vision import matrices
from asynctrt.vision.arguments import Size, whole
from asynctrt.vision.frame import MAKERS, Frame, VideoFrame
from asynctrt.vision.geometry import PACKED
from asynctrt.vision.history import History
from asynctrt.vision.projection import Projection
from asynctrt.vision.style import Style, choose_style, with_width
from asynctrt.vision.warp import Warp

Widths: TypeAlias = SupportsIndex | Iterable[SupportsIndex] | None

_LONGEST_PAST = 4096


class Projector:
    """Warps frames to the size, layout and dtype of one input, and remembers the last few.

    The model is given `(pixel - mean) * scale`. With `history=n` it sees n frames, `step` calls
    apart, oldest first, on its time axis or else stacked on its channels. With `antialias`,
    shrinking averages as Pillow's bilinear resize does.

    Without `antialias`, the four nearest pixels are blended, as in OpenCV. `mean` and `scale` are
    each one number, or one for each channel. Integer dtypes are rounded and saturated. History
    follows the order of the calls to `project`, each with one matrix, and reaches back at most
    4,096 frames.

    `channels="yuv420"` gives the six channels that openpilot's models take: Y[0::2, 0::2], Y[1::2,
    0::2], Y[0::2, 1::2], Y[1::2, 1::2], U and V. The matrix and `size` then refer to Y, which is
    twice the input's size.
    """

    def __init__(
        self,
        pool: Pool,
        input: str | None = None,
        history: int = 1,
        step: int = 1,
        *,
        channels: str = "rgb",
        mean: ArrayLike = 0,
        scale: ArrayLike = 1,
        border: ArrayLike | str = 0,
        layout: str | None = None,
        size: Size | None = None,
        device: str | None = None,
        antialias: bool = False,
    ) -> None:
        if not isinstance(pool, Pool):
            raise InputError(f"Projector takes an open pool, not a {type(pool).__name__}")
        spec = _choose_input(pool, input)
        if FREE in spec.max_shape or router_of(pool).root.has_open_lengths:
            spec = of_any_size(spec, size)
        frames = whole("history", history, 1, _LONGEST_PAST)
        self._step = whole("step", step, 1, _LONGEST_PAST // max(frames - 1, 1))
        is_padded = bool(pool.buckets and signature_of(pool)[spec.name].padded)
        try:
            self._style = choose_style(
                spec,
                frames=frames,
                channels=channels,
                layout=layout,
                size=size,
                mean=mean,
                scale=scale,
                border=border,
                antialias=checks.flag("antialias", antialias),
                is_padded=is_padded,
            )
        except InputError as error:
            raise InputError(f"input {spec.name!r}: {error}") from None
        self._widths = (self._style.size[0],) * 2
        if len(spec.shape) > 2 and size is None and channels != "yuv420":
            axis = 1 + self._style.axes.index("w")
            is_short = is_padded and spec.min_shape[axis] < spec.max_shape[axis]
            self._widths = 1 if is_short else max(spec.min_shape[axis], 1), spec.max_shape[axis]
        self._pool = pool
        self._name = spec.name
        self._gpus = list(router_of(pool).runners.gpus)
        self._device = _choose_device(self._gpus, device)
        self._first_gpu = self._gpus[0] if self._gpus else None
        self._history: History | None = None

    @property
    def size(self) -> Size:
        """The (width, height) of the picture that a matrix maps from."""
        return self._style.size

    def project(self, frame: Frame, matrix: ArrayLike, *, width: Widths = None) -> Projection:
        """A value for this input, which `infer`, `submit` and `map` take like an array.

        `matrix` is 3x3, and maps a pixel of the input to one of the frame; (n, 3, 3) gives n rows.
        `width` ends each row's crop after that many columns, and the border follows. A free width
        then fits the widest. This call gives the frame its place in the history.
        """
        if not isinstance(frame, Frame):
            raise InputError(
                f"project() takes a Frame, not a {type(frame).__name__}; describe the pixels with "
                f"{MAKERS}"
            )
        style, widths = (self._style, None) if width is None else self._narrowed(width)
        rows = matrices.pack_rows(matrix, widths)
        if type(frame) is VideoFrame:
            if frame._turn is not None:
                rows = matrices.pack_rows(frame._turn @ np.asarray(matrix, float), widths)
            frame = frame._stored
        packed = rows[0] if rows else b""
        if style.frames > 1 and (len(rows) != 1 or style is not self._style):
            raise InputError("with history=, a call has one matrix, and its width cannot vary")
        if style.channels == "yuv420" and frame._geometry.kind == PACKED:
            raise InputError(f"channels='yuv420' takes NV12 or I420 frames, not {frame.format}")
        history = self._history
        device = self._device if history is None else history.device
        if (own := frame._buffer.block.device) is not None:
            if own not in self._gpus or device not in (None, own):
                raise self._elsewhere(own, device)
            device = own
        home = device or self._first_gpu
        if style.frames == 1:
            return Projection(Warp(style, frame, packed), device, home, rows)
        if history is None:
            history = self._history = History(style.frames, self._step, home)
        place = history, history.add(frame, packed)
        return Projection(Warp(style, frame, packed, place), home, home)

    async def infer(
        self,
        frame: Frame,
        matrix: ArrayLike,
        *,
        width: Widths = None,
        timeout: float | None = None,
        priority: float = 0,
        outputs: Names | None = None,
        on_device: bool | Names = False,
    ) -> dict[str, Any]:
        """`pool.infer(projector.project(frame, matrix))`, for a model with one input."""
        projection = self.project(frame, matrix, width=width)
        try:
            return await self._pool.infer(
                projection, timeout=timeout, priority=priority, outputs=outputs, on_device=on_device
            )
        except BaseException:
            projection._withdraw()
            raise

    def reset(self) -> None:
        """Forget the past. Frames that were projected before this call keep theirs."""
        self._history = None

    def __repr__(self) -> str:
        style, (width, height) = self._style, self.size
        return (
            f"<Projector into {self._name!r}: {style.channels} {width}x{height}, "
            f"history={style.frames}, step={self._step}>"
        )

    def _narrowed(self, width: Any) -> tuple[Style, list[int]]:
        least, most = self._widths
        widths = [
            whole("width", own, 0, most) for own in (width if np.iterable(width) else [width])
        ]
        if self._style.border is None:
            raise InputError("width= needs a number as the projector's border, to follow the crop")
        widest = max([least, *widths])
        return self._style if widest == self.size[0] else with_width(self._style, widest), widths

    def _elsewhere(self, own: Device, wanted: Device | None) -> InputError:
        if not self._gpus:
            return InputError(f"the frame is on {own}, but the pool runs on the CPU; download it")
        where = wanted or " and ".join(map(str, self._gpus))
        return InputError(f"the frame is on {own}, but its projector is on {where}; move it there")


def _choose_input(pool: Pool, name: str | None) -> InputSpec:
    inputs = pool.inputs
    if name is None and len(inputs) == 1:
        return next(iter(inputs.values()))
    if not isinstance(name, str) or name not in inputs:
        raise InputError(f"input= must name one of the model's inputs {list(inputs)}, not {name!r}")
    return inputs[name]


def _choose_device(gpus: list[Device], name: str | None) -> Device | None:
    if name is None or (name == "cpu" and not gpus):
        return None
    for gpu in gpus:
        if str(gpu) == ("cuda:0" if name == "cuda" else name):
            return gpu
    raise InputError(
        f"device must be one of the pool's {list(map(str, gpus)) or ['cpu']}: {name!r}"
    )


def of_any_size(spec: InputSpec, size: Size | None) -> InputSpec:
    """For a pool whose ranges follow its requests."""
    if FREE in spec.shape[1:] and size is None:
        raise InputError(f"input {spec.name!r} takes pictures of any size, so pass size=")
    low, high = (tuple(end if n == FREE else n for n in spec.shape) for end in (1, sys.maxsize))
    return replace(spec, min_shape=low, opt_shape=low, max_shape=high)

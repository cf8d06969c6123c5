"""The arguments that several commands share. A mistake in one is a usage error."""

import re
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from asynctrt.cli.axis_flags import named
from asynctrt.errors import InputError
from asynctrt.pool.options import check_device, check_range, check_size, in_bytes
from asynctrt.spec import Shape

_LEAST_BARE_WORKSPACE = 1 << 20  # Fewer bytes are of no use, so such a number is likely in MiB.


class PrecisionName(str, Enum):
    FP16 = "fp16"

    def __str__(self) -> str:
        return self.value


def _usage(check: Callable[[Any], object]) -> Callable[[Any], Any]:
    def callback(value: Any) -> Any:
        try:
            if value is not None:
                check(value)
        except InputError as error:
            raise typer.BadParameter(str(error)) from None
        return value

    return callback


def _shapes_option(end: str, text: str) -> Any:
    names = f"--{end}-shapes", f"--{end}Shapes"
    return typer.Option(*names, metavar="NAME:1x3x48x32,...", help=text, show_default=False)


def size_option(text: str) -> Any:
    check = _usage(lambda size: check_size("it", in_bytes(size)))
    return typer.Option(help=f"{text}, such as 2GiB.", callback=check)


Model = Annotated[Path, typer.Argument(help="An ONNX model or an engine.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Inputs = Annotated[
    Path | None, typer.Option(help="An .npz file of inputs by name. By default, random ones.")
]
MinShapes = Annotated[list[str] | None, _shapes_option("min", "The smallest input shapes.")]
OptShapes = Annotated[list[str] | None, _shapes_option("opt", "The shapes to tune for.")]
MaxShapes = Annotated[
    list[str] | None,
    _shapes_option("max", "The largest input shapes. Repeat these flags for more profiles."),
]
MaxBatch = Annotated[int | None, typer.Option(min=1, help="The most rows in one launch.")]
Precision = Annotated[PrecisionName | None, typer.Option(help="Convert an ONNX model first.")]
Plugins = Annotated[
    list[Path] | None,
    typer.Option("--plugin", metavar="PATH", help="A plugin library. May be repeated."),
]
AllowEngineCode = Annotated[
    bool, typer.Option("--allow-engine-code", help="Run host code that the engine carries.")
]
Device = Annotated[
    str | None, typer.Option(help="auto, cpu, cuda or cuda:N.", callback=_usage(check_device))
]
Devices = Annotated[
    list[str] | None,
    typer.Option(
        help="auto, cpu, cuda or cuda:N. Repeat it for several GPUs.",
        # Older releases of typer fail if a list's callback returns None.
        callback=lambda names: list(map(_usage(check_device), names or ())),
    ),
]
Workspace = Annotated[str | None, size_option("The most scratch memory for a layer")]
MemoryLimit = Annotated[str | None, size_option("The most memory for a pool")]


def profiles_from(
    lows: list[str] | None, opts: list[str] | None, highs: list[str] | None
) -> list[dict[str, tuple[Shape, Shape, Shape]]] | None:
    """As in trtexec, opt alone means exactly that shape. Without opt, it is the max."""
    given = [flags or [] for flags in (lows, opts, highs)]
    counts = {len(flags) for flags in given if flags}
    if len(counts) > 1:
        raise typer.BadParameter("give --min-shapes, --opt-shapes and --max-shapes once a profile")
    profiles = []
    for number in range(max(counts, default=0)):
        low, opt, high = (
            _parse(f"--{end}-shapes", flags[number]) if flags else {}
            for end, flags in zip(("min", "opt", "max"), given, strict=True)
        )
        profile = {}
        for name in low | opt | high:
            if name in low and name in high:
                profile[name] = (low[name], opt.get(name, high[name]), high[name])
            elif name not in low and name not in high:
                profile[name] = (opt[name], opt[name], opt[name])
            else:
                raise typer.BadParameter(f"{name!r} needs both --min-shapes and --max-shapes")
            try:
                check_range(name, profile[name])
            except InputError:
                raise typer.BadParameter(
                    f"the shapes of {name!r} need one rank, and min <= opt <= max on each axis"
                ) from None
        profiles.append(profile)
    return profiles or None


def _parse(flag: str, text: str) -> dict[str, Shape]:
    found = named(flag, [text], "[0-9]+(?:[xX][0-9]+)*|scalar|", "x:1x3x48x32 or ids:1x8,mask:1x8")
    return {name: tuple(map(int, re.findall("[0-9]+", lengths))) for name, lengths in found}


def workspace_from(size: str | None) -> str | None:
    if size and size.isdecimal() and int(size) < _LEAST_BARE_WORKSPACE:
        raise typer.BadParameter(
            f"give --workspace {size} a unit: {size}MiB, as trtexec would take it, or {size}B"
        )
    return in_bytes(size)

"""How the options that are more than a number or a switch are spelled as flags.

Each function's parameters are the flags, and its result is the option as `open_pool` takes it.
The first flag has the option's own help.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from asynctrt.cli.step_syntax import chains
from asynctrt.errors import InputError
from asynctrt.options import checks
from asynctrt.spec import Buckets, Shape, State

_LEAST_BARE_WORKSPACE = 1 << 20  # Fewer bytes are of no use, so such a number is likely in MiB.
_SHAPES = "NAME:1x3x48x32,..."

Texts = list[str] | None


def flag(example: str, text: str = "", *names: str) -> Any:
    return typer.Option(*names, metavar=example, help=text, show_default=False)


def device(device: Annotated[Texts, flag("cuda:N")] = None) -> object:
    return device[0] if device and len(device) == 1 else device


def precision(precision: Annotated[str | None, flag("fp16")] = None) -> str | None:
    return precision


def plugins(plugin: Annotated[list[Path] | None, flag("PATH")] = None) -> list[Path] | None:
    return plugin


def workspace(workspace: Annotated[str | None, flag("SIZE")] = None) -> str | None:
    if workspace and workspace.isdecimal() and int(workspace) < _LEAST_BARE_WORKSPACE:
        raise typer.BadParameter(
            f"give --workspace {workspace} a unit: {workspace}MiB, as trtexec would take it, or "
            f"{workspace}B"
        )
    return checks.in_bytes(workspace)


def memory_limit(memory_limit: Annotated[str | None, flag("SIZE")] = None) -> str | None:
    return checks.in_bytes(memory_limit)


def before(before: Annotated[Texts, flag("NAME=STEP")] = None) -> dict[str, list[object]]:
    return chains("--before", before)


def after(after: Annotated[Texts, flag("NAME=STEP")] = None) -> dict[str, list[object]]:
    return chains("--after", after)


def axes(axes: Annotated[Texts, flag("NAME:1:512,...")] = None) -> dict[str, tuple[int, ...]]:
    found = named("--axes", axes, r"[0-9]+(?::[0-9]+){1,2}", "length:1:512")
    return {name: tuple(map(int, ends.split(":"))) for name, ends in found}


def batch_axes(batch_axes: Annotated[Texts, flag("NAME:1,...")] = None) -> dict[str, int | None]:
    found = named("--batch-axes", batch_axes, r"[0-9]+|[Nn]one", "state:1,sr:none")
    return {name: int(axis) if axis.isdecimal() else None for name, axis in found}


def buckets(
    buckets: Annotated[str | None, flag("16,64")] = None,
    pad: Annotated[Texts, flag("NAME:0,...", "Each padded input's pad value.")] = None,
    pad_axes: Annotated[str | None, flag("2,3", "The axes to pad. By default, 1.")] = None,
    inexact: Annotated[bool, flag("", "Pad even if that changes the answer.", "--inexact")] = False,
) -> Buckets | bool | None:
    number = r"[-+]?(?:inf|[0-9]*\.?[0-9]+(?:e[-+]?[0-9]+)?)"
    values = {name: float(value) for name, value in named("--pad", pad, number, "input_ids:0")}
    has_more = values or pad_axes is not None or inexact
    if buckets == "off":
        if has_more:
            raise typer.BadParameter(
                "--buckets off does not go with --pad, --pad-axes or --inexact"
            )
        return False
    if buckets is None and not has_more:
        return None
    axis = _integers("--pad-axes", pad_axes) or 1
    return Buckets(_integers("--buckets", buckets), values or None, axis, exact=not inexact)


def state(
    state: Annotated[Texts, flag("OUTPUT=INPUT")] = None,
    mask: Annotated[str | None, flag("NAME", "The mask of state that grows.")] = None,
    positions: Annotated[str | None, flag("NAME", "Its input of positions.")] = None,
) -> State | None:
    """Names often hold colons, so a link has an equals sign."""
    pairs = [text.partition("=")[::2] for text in state or ()]
    if not all(map(all, pairs)) or len(dict(pairs)) < len(pairs):
        raise typer.BadParameter(
            "each is like stateN=state, for its own output", param_hint="--state"
        )
    if not pairs and (mask or positions):
        raise typer.BadParameter("--mask and --positions need --state")
    return State(dict(pairs), mask=mask, positions=positions) if pairs else None


def profiles(
    min_shapes: Annotated[Texts, flag(_SHAPES, "", "--min-shapes", "--minShapes")] = None,
    opt_shapes: Annotated[
        Texts, flag(_SHAPES, "The shapes to tune for.", "--opt-shapes", "--optShapes")
    ] = None,
    max_shapes: Annotated[
        Texts, flag(_SHAPES, "The largest shapes.", "--max-shapes", "--maxShapes")
    ] = None,
) -> list[dict[str, tuple[Shape, Shape, Shape]]] | None:
    """As in trtexec, opt alone means exactly that shape. Without opt, it is the max."""
    given = [flags or [] for flags in (min_shapes, opt_shapes, max_shapes)]
    counts = {len(flags) for flags in given if flags}
    if len(counts) > 1:
        raise typer.BadParameter("give --min-shapes, --opt-shapes and --max-shapes once a profile")
    profiles = []
    for number in range(max(counts, default=0)):
        low, opt, high = (
            _shapes(f"--{end}-shapes", flags[number]) if flags else {}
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
                checks.shape_range(name, profile[name])
            except InputError:
                raise typer.BadParameter(
                    f"the shapes of {name!r} need one rank, and min <= opt <= max on each axis"
                ) from None
        profiles.append(profile)
    return profiles or None


def _shapes(flag: str, text: str) -> dict[str, Shape]:
    found = named(flag, [text], "[0-9]+(?:[xX][0-9]+)*|scalar|", "x:1x3x48x32 or ids:1x8,mask:1x8")
    return {name: tuple(map(int, re.findall("[0-9]+", lengths))) for name, lengths in found}


def named(
    flag: str, texts: list[str] | None, value: str, example: str
) -> Iterator[tuple[str, str]]:
    """`a:1,'b:0':4`. A name may hold colons, and commas too if it is quoted."""
    item = re.compile(rf"\s*('[^']+'|\"[^\"]+\"|[^,]+?)\s*:\s*({value})\s*(?:,|$)")
    seen = set()
    for text in texts or ():
        position = 0
        while position < len(text) or not position:
            if (found := item.match(text, position)) is None:
                raise typer.BadParameter(f"{text!r} is not like {example}", param_hint=flag)
            name = found[1][1:-1] if found[1][0] == found[1][-1] in "'\"" else found[1]
            if name in seen:
                raise typer.BadParameter(f"{text!r} names {name!r} twice", param_hint=flag)
            seen.add(name)
            position = found.end()
            yield name, found[2]


def _integers(flag: str, text: str | None) -> list[int] | None:
    if text is not None and not re.fullmatch(r"[0-9]+(,[0-9]+)*", text.replace(" ", "")):
        raise typer.BadParameter(f"{text!r} is not a list of whole numbers", param_hint=flag)
    return None if text is None else list(map(int, text.split(",")))


def batching(
    batching: Annotated[bool | None, typer.Option(show_default=False)] = None,
) -> bool | None:
    return batching

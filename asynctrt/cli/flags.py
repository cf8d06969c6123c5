"""The arguments that commands share. A pool's are generated from the fields of `Options`."""

import copy
import functools
import inspect
from collections.abc import Callable, Collection
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, TypeAlias, get_args

import typer

from asynctrt.cli import flag_syntax
from asynctrt.errors import InputError
from asynctrt.options import DECLARATIONS, Options, checks

Command: TypeAlias = Callable[..., None]
PoolFlags: TypeAlias = dict[str, Any]
"""The options that were given, as `open_pool` takes them."""

Model = Annotated[Path, typer.Argument(help="An ONNX model or an engine.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Inputs = Annotated[
    Path | None, typer.Option(help="An .npz file of inputs by name. By default, random ones.")
]


def with_pool_flags(*, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Puts a flag for each option in place of a command's `pool` parameter, which gets them all."""
    names = [name for name, own in DECLARATIONS.items() if own.help and name not in without]
    flags = {name: _flags_of(name) for name in names}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**given: Any) -> None:
            values = {
                name: _value(name, [given.pop(f.name) for f in flags[name]]) for name in names
            }
            command(**given, pool={n: v for n, v in values.items() if v not in (None, {}, [])})

        own = [p for p in inspect.signature(command).parameters.values() if p.name != "pool"]
        parameters = own + [flag for name in names for flag in flags[name]]
        parameters = [p.replace(kind=Parameter.KEYWORD_ONLY) for p in parameters]
        vars(run)["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        return run

    return decorate


def checked_flag(check: Callable[[str, Any], Any], text: str) -> Any:
    """For text that is no option of a pool."""

    def callback(value: str | None) -> str | None:
        if value is not None:
            _checked(check, "it", checks.in_bytes(value))
        return value

    return typer.Option(help=text, callback=callback)


def _flags_of(name: str) -> list[Parameter]:
    text = DECLARATIONS[name].help
    if spelling := getattr(flag_syntax, name, None):
        first, *more = inspect.signature(spelling).parameters.values()
        kind, option = get_args(first.annotation)
        (option := copy.copy(option)).help = text
        return [first.replace(annotation=Annotated[kind, option]), *more]
    kind, default = Options.__annotations__[name], DECLARATIONS[name].default
    switch = [f"--{name.replace('_', '-')}"] * (default is False)  # So there is no --no- form.
    annotation = Annotated[kind, typer.Option(*switch, help=text, show_default=False)]  # type: ignore[valid-type]
    return [Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)]


def _value(name: str, flags: list[Any]) -> Any:
    value = spelling(*flags) if (spelling := getattr(flag_syntax, name, None)) else flags[0]
    if value not in (None, []):
        _checked(DECLARATIONS[name].check, name, value, f"--{name.replace('_', '-')}")
    return value


def _checked(
    check: Callable[[str, Any], Any], name: str, value: Any, flag: str | None = None
) -> None:
    """A mistake in a flag is a usage error."""
    try:
        check(name, value)
    except InputError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None

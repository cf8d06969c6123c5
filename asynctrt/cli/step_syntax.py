"""How a step is spelled in `--before` and `--after`."""

import ast
import re
from pathlib import Path
from typing import Any

import typer

from asynctrt import steps
from asynctrt.errors import InputError

_CALL = re.compile(rf"({'|'.join(steps.__all__)})\s*(\(.*\))?", re.DOTALL)


def chains(flag: str, texts: list[str] | None) -> dict[str, list[object]]:
    """Steps for one name run in the order of their flags."""
    chains: dict[str, list[object]] = {}
    for text in texts or ():
        name, _, step = text.partition("=")
        try:
            if not (name and step) or _CALL.fullmatch(text):
                raise InputError("it is not like x=step.onnx, x=pixels or 'y=top_k(5)'")
            chains.setdefault(name, []).append(_step(step))
        except (ArithmeticError, SyntaxError, TypeError, ValueError) as error:
            raise typer.BadParameter(f"{text!r}: {error}", param_hint=flag) from None
    return chains


def _step(text: str) -> object:
    """The call is read, and never run as Python."""
    if not (found := _CALL.fullmatch(text.strip())):
        if re.fullmatch(r"\w+\s*\([^)]*\)?", text):
            raise InputError(f"a step is an ONNX file, or a whole call of one of {steps.__all__}")
        return Path(text)
    call = ast.parse(f"step{found[2] or '()'}", mode="eval").body
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
        raise InputError("it is not one call; repeat the flag for more steps")
    keywords = {str(keyword.arg): _argument(keyword.value) for keyword in call.keywords}
    return getattr(steps, found[1])(*map(_argument, call.args), **keywords)


def _argument(node: ast.expr) -> Any:
    match node:
        case ast.Name(name):  # This spares a tensor's name a second pair of quotes.
            return name
        case ast.List(items) | ast.Tuple(items):
            return list(map(_argument, items))
        case ast.BinOp(left, ast.Div(), right):
            return _argument(left) / _argument(right)
        case ast.UnaryOp(ast.USub(), operand):
            return -_argument(operand)
        case ast.Constant(value):
            return value
    raise InputError("an argument may be a number, a quotient, a list of those, or a name")

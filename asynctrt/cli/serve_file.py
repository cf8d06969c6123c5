"""serve.toml. Its keys are the command's flags, so each is checked by the flag's own code."""

import difflib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import typer

from asynctrt.cli import flags

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_PATHS = ("source", "model_repository", "tls_cert", "tls_key", "api_key_file", "plugin")
_WITH_EQUALS = ("before", "after", "state")
_KEY = "asynctrt.models"


class Table(NamedTuple):
    source: Path | None
    flags: flags.PoolFlags


def read(context: typer.Context, path: Path | None) -> Path | None:
    """The callback of --config. Its values become defaults, so the command line wins."""
    if path is None:
        return None
    try:
        content = tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeError:
        raise typer.BadParameter(f"{path} is not UTF-8; save it as UTF-8") from None
    except (OSError, ValueError, RecursionError) as error:
        raise typer.BadParameter(f"{path}: {error}") from None
    models = content.pop("models", {})
    if not isinstance(models, dict) or not all(isinstance(own, dict) for own in models.values()):
        raise typer.BadParameter(f"{path}: each model needs a table, such as [models.NAME]")
    context.default_map = _defaults(context, content, path, "")
    context.meta[_KEY] = {name: _table(name, own, path) for name, own in models.items()}
    return path


def tables(context: typer.Context) -> Mapping[str, Table]:
    return dict(context.meta.get(_KEY, {}))


def _table(name: str, content: dict[str, Any], path: Path) -> Table:
    @flags.with_pool_flags(without=["refittable"])
    def command(pool: flags.PoolFlags, source: Path | None = None) -> None:
        found.append(Table(source, pool))

    found, where = list[Table](), f"models.{name}."
    (app := typer.Typer(add_completion=False)).command()(command)
    own = typer.main.get_command(app)
    defaults = _defaults(typer.Context(own), content, path, where)
    try:
        own.main([], standalone_mode=False, default_map=defaults)
    except typer.BadParameter as error:
        raise typer.BadParameter(f"{path}, [models.{name}]: {error.format_message()}") from None
    return found[0]


def _defaults(context: Any, content: dict[str, Any], path: Path, where: str) -> dict[str, Any]:
    known = {
        own.name: own for own in context.command.params if own.name not in ("config", "models")
    }
    defaults = {}
    for key, value in content.items():
        if (name := key.replace("-", "_")) not in known:
            like = "".join(f"; try {own}" for own in difflib.get_close_matches(name, known, 1))
            raise typer.BadParameter(f"{path}: {where}{key} is no option{like}")
        flag = known[name]
        if isinstance(value, dict):
            texts = [text for own in value.items() for text in _pairs(name, *own, path)]
        else:
            texts = list(map(_text, value if isinstance(value, list) else [value]))
        if name in _PATHS:
            texts = [own if own.startswith("hf:") else str(path.parent / own) for own in texts]
        if name in ("min_shapes", "opt_shapes", "max_shapes") and isinstance(value, dict):
            texts = [",".join(texts)]
        defaults[name] = texts if flag.multiple else ",".join(texts)
        try:
            flag.process_value(context, defaults[name])
        except typer.BadParameter as error:
            raise typer.BadParameter(f"{path}: {where}{key}: {error.message}") from None
    return defaults


def _pairs(flag: str, name: str, value: Any, path: Path) -> list[str]:
    parts = list(map(_text, value if isinstance(value, list) else [value]))
    if flag in _WITH_EQUALS:
        return [f"{name}={path.parent / own if own.endswith('.onnx') else own}" for own in parts]
    return [f"'{name}':{('x' if flag.endswith('shapes') else ':').join(parts)}"]


def _text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)

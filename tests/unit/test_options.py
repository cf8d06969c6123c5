"""Each option is declared once, and all else follows its declaration."""

import inspect
import re
from pathlib import Path

import pytest
import typer

import asynctrt
from asynctrt.cli.main import app
from asynctrt.options import DECLARATIONS, Options

DEFAULTS = {name: declared.default for name, declared in DECLARATIONS.items()}


def keywords(function):
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}


def flags_of(command):
    return {flag for p in typer.main.get_command(app).commands[command].params for flag in p.opts}


def test_open_pool_takes_every_option_and_documents_it():
    assert keywords(asynctrt.open_pool) == DEFAULTS
    assert re.findall(r"(?m)^ +(\w+): ", asynctrt.open_pool.__doc__) == ["model", *DEFAULTS]
    manual = (Path(__file__).parents[2] / "docs/api.md").read_text()
    assert [name for name in DEFAULTS if f"`{name}`" not in manual] == []


def test_build_takes_those_that_shape_an_engine():
    shaping = {name for name, declared in DECLARATIONS.items() if declared.effect}
    wanted = shaping - {"batching", "memory_limit"} | {
        "device",
        "example",
        "check",
        "cache",
        "progress",
    }
    assert keywords(asynctrt.build) == {n: DEFAULTS[n] for n in wanted} | {"progress": True}


@pytest.mark.parametrize("command", ["inspect", "verify", "bench", "serve"])
def test_a_command_has_the_flags_that_decide_the_plan(command):
    assert flags_of(command) >= {
        *("--max-batch", "--axes", "--minShapes", "--buckets", "--inexact", "--after", "--plugin"),
        *("--batching", "--memory-limit", "--precision", "--workspace"),
    }


@pytest.mark.parametrize("name", DEFAULTS)
def test_a_bad_value_is_refused_by_its_name(name):
    with pytest.raises(asynctrt.InputError, match=name):
        Options.of(**{name: object()})

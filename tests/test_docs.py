"""Every Python snippet in the README and the docs runs, and no public name is left out."""

import ast
import asyncio
import dataclasses
import inspect
import re
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import typer

import asynctrt
from asynctrt.cli.main import app
from asynctrt.graph.hub import Files
from examples import toy_models
from tests.sequences.models import DECODER
from tests.simulation.install import simulate

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPETS = [
    pytest.param(code, id=f"{page.name}-{index}")
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.timeout(300)
@pytest.mark.parametrize("code", SNIPPETS)
def test_a_snippet_prints_what_it_says(code, tmp_path, monkeypatch):
    """A `print(...)  # text` line promises that text."""
    if "import torch" in code:
        pytest.importorskip("torch")
        pytest.importorskip("onnxscript")
    for address in re.findall(r'"(hf://.*?)"', code):
        try:
            Files.at(address).need("onnx/model.onnx")
        except asynctrt.ModelError:
            pytest.skip("the model cannot be downloaded")
    monkeypatch.chdir(tmp_path)
    toy_models.write(tmp_path)
    (tmp_path / "decoder.onnx").write_bytes(DECODER)
    # One snippet replaces this class, and monkeypatch puts it back.
    monkeypatch.setattr(onnxruntime, "InferenceSession", onnxruntime.InferenceSession)
    printed = []
    names = {"print": lambda *values: printed.append(" ".join(map(str, values)))}
    compiled = compile(code, "snippet", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)

    async def run_fragment():
        async with asynctrt.open_pool("model.onnx") as pool:
            x = np.ones((1, 4), np.float32)
            given = {"asyncio": asyncio, "asynctrt": asynctrt, "np": np, "pool": pool, "x": x}
            result = eval(compiled, names | given)
            if compiled.co_flags & inspect.CO_COROUTINE:
                await result

    if "import asynctrt" in code:
        exec(compiled, names)
    else:
        needs_a_gpu = "asynctrt.build(" in code or "cuda:" in code
        with simulate() if needs_a_gpu else nullcontext():
            asyncio.run(run_fragment())
    promised = re.findall(r"print\(.*\)  # (.*)", code)
    assert promised
    assert set(promised) <= set(printed)


def words_of(page):
    return set(re.findall(r"\w+", (ROOT / "docs" / page).read_text()))


def test_the_api_page_is_complete():
    names = {*asynctrt.__all__, *inspect.signature(asynctrt.open_pool).parameters}
    names |= set(inspect.signature(asynctrt.build).parameters)
    for owner in (
        asynctrt.Pool,
        asynctrt.Request,
        asynctrt.Sequence,
        asynctrt.Tensor,
        asynctrt.Stream,
    ):
        names |= {name for name in dir(owner) if not name.startswith("_")}
    for owner in (
        asynctrt.Statistics,
        asynctrt.Timing,
        asynctrt.Health,
        asynctrt.InputSpec,
        asynctrt.Decision,
        asynctrt.MemoryPlan,
    ):
        names |= {field.name for field in dataclasses.fields(owner)}
    assert names - words_of("api.md") == set()
    assert {field.name for field in dataclasses.fields(asynctrt.Buckets)} <= words_of("exports.md")


def test_every_flag_and_environment_variable_is_documented():
    docs = "".join(page.read_text() for page in PAGES)
    commands = typer.main.get_command(app).commands.values()
    names = {name for command in commands for option in command.params for name in option.opts}
    names = {name for name in names if name.startswith("--")}
    for module in ROOT.glob("asynctrt/**/*.py"):
        names |= set(re.findall(r"ASYNCTRT_\w+", module.read_text()))
    assert names - set(re.findall(r"[\w-]+", docs)) == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.M)
        assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]

import functools

import numpy as np
import pytest

import asynctrt
from asynctrt.graph.onnx_file import require
from asynctrt.pool import runners
from tests.serving.conftest import device, gate  # noqa: F401 - They are fixtures.

onnxruntime = require("onnxruntime", "comparing")
Reference = onnxruntime.InferenceSession


def numbers(*shape, seed=0):
    """Small integers, on which any order of arithmetic is exact."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float32)


def assert_same(found, wanted):
    assert type(found) is list
    for a, b in zip(found, wanted, strict=True):
        assert type(a) is type(b)
        np.testing.assert_array_equal(a, b, strict=True)


@pytest.fixture
def make(device):  # noqa: F811
    """Makes sessions on the device, and closes them before it goes."""
    made = []

    def make(model, **options):
        made.append(asynctrt.InferenceSession(model, device=device, streams=2, **options))
        return made[-1]

    yield make
    while made:
        made.pop().close()


@pytest.fixture
def agrees(make):
    """Runs the feeds through a new session and through ONNX Runtime's, and returns ours."""

    def agrees(model, feeds, **options):
        session, reference = make(model, **options), Reference(model)
        for feed in feeds:
            assert_same(session.run(None, feed), reference.run(None, feed))
        return session

    return agrees


class Opens(list):
    """The `shapes=` of each pool that a session tried to open. `before` is called with it first."""

    def before(self, shapes):
        pass

    def ends(self, name):
        return [(shapes[name][0], shapes[name][-1]) for shapes in self]


@pytest.fixture
def opens(monkeypatch):
    opens = Opens()

    async def open_runner(source, options, shared):
        if shapes := {n: (r.min, r.opt, r.max) for n, r in (options.shapes or {}).items()}:
            opens.append(shapes)
            opens.before(shapes)
        return await real(source, options, shared)

    real = runners.open_runner
    monkeypatch.setattr(runners, "open_runner", open_runner)
    return opens


@pytest.fixture
def swap_in(monkeypatch):
    """Puts the session where a module finds ONNX Runtime's, and returns those it then makes."""
    made = []

    def swap_in(module, **options):
        class Session(asynctrt.InferenceSession):
            __init__ = functools.partialmethod(asynctrt.InferenceSession.__init__, **options)

            def __new__(cls, *_, **__):
                made.append(super().__new__(cls))
                return made[-1]

        monkeypatch.setattr(module, "InferenceSession", Session)
        return made

    yield swap_in
    while made:
        made.pop().close()

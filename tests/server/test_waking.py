"""Who is worth staying awake for."""

import os
from types import SimpleNamespace

import pytest

from asynctrt.server.processes import spinner

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@pytest.mark.parametrize(
    ("cores", "gap", "others", "is_expected"),
    [(16, 0.001, 0, True), (2, 0.001, 0, False), (16, 0.01, 0, False), (16, 0.001, 1, False)],
)
async def test_only_a_lone_client_that_asks_again_at_once(
    monkeypatch, cores, gap, others, is_expected
):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(spinner, "time", clock)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    lone, found = spinner.SingleClient(), []
    for _ in range(others):
        lone.began()
    for _ in range(8):
        lone.began()
        clock.now += 0.5
        found.append(lone.ended())
        clock.now += gap
    clock.now += 1
    assert (found[0], found[-1]) == (False, is_expected)

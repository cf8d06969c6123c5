"""The figures in docs/performance.md that need no peer. Exits with 1 if a target is missed."""

import argparse
import asyncio
import os
import sys
import tempfile
import traceback
from pathlib import Path

from tests.benchmarks import (
    accuracy,
    any_model,
    assets,
    cameras,
    cold_starts,
    integrity,
    loading,
    memory,
    overlap,
    pipelines,
    policy,
    production,
    rounds,
    sequences,
    soak,
    speed,
    steps,
    videos,
    zoo,
)
from tests.benchmarks.report import Report
from tests.benchmarks.workloads import MODELS
from tests.conftest import why_no_gpu

PARTS = {
    "resnet": accuracy.resnet,
    "minilm": accuracy.minilm,
    "detector": accuracy.detector,
    "cache": loading.cache,
    "refit": loading.refit,
    "integrity": lambda report, _: integrity.run(report),
    "speed": speed.run,
    "models": lambda report, folder: zoo.run(report, folder, arguments.models),
    "overlap": overlap.run,
    "one-row": overlap.one_row,
    "starts": cold_starts.run,
    "detour": cold_starts.known_beside_new,
    "padding": any_model.padding,
    "recurrent": any_model.recurrent,
    "sequences": lambda report, _: sequences.run(report),
    "pages": any_model.pages,
    "strangers": any_model.new_shapes,
    "bound": any_model.shape_memory,
    "policy": policy.run,
    "portals": policy.portals,
    "cameras": cameras.run,
    "pipelines": pipelines.run,
    "videos": videos.run,
    "steps": lambda report, _: steps.run(report),
    "memory": memory.run,
    "plans": memory.plans,
    "overload": production.overload,
    "timeouts": production.timeouts,
    "swaps": production.swaps,
    "metrics": production.metrics,
    "soak": lambda report, _: soak.run(report),
    "opens": lambda report, _: memory.opens(report),
    "shapes": lambda report, _: memory.new_shapes(report),
}


async def main(folder, parts):
    report = Report()
    for name in parts:
        try:
            await PARTS[name](report, folder)
        except Exception:  # The other parts are still worth having.
            traceback.print_exc()
            report.missed.append(name)
    print("\nMissed:" if report.missed else "\nEvery target was met.", *report.missed, sep="\n  ")
    return bool(report.missed)


parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
parser.add_argument("folder", type=Path, help="where the models are, or are to be put")
parser.add_argument(
    "--only", nargs="+", choices=PARTS, default=list(PARTS), help="the parts to run"
)
parser.add_argument(
    "--models", nargs="+", choices=MODELS, default=list(MODELS), help="for the part `models`"
)
parser.add_argument("--quick", action="store_true", help="measure in fewer and shorter rounds")
arguments = parser.parse_args()
if arguments.quick:
    rounds.hurry()
if reason := why_no_gpu():
    sys.exit(f"The benchmarks need a GPU and TensorRT: {reason}")
assets.prepare(arguments.folder)
with tempfile.TemporaryDirectory() as cache:  # The parts share it, and each run starts afresh.
    os.environ["ASYNCTRT_CACHE"] = cache
    sys.exit(asyncio.run(main(arguments.folder, arguments.only)))

"""The command, steered by files: `python -m tests.server.launch FOLDER TARGET serve ...`.

| While FOLDER has | Then |
|---|---|
| hold | No batch is seen to end. |
| fault | The simulated GPU breaks, once. |
| no-gpu | No model opens, as if the GPU had gone. |
| impatient | A pool that opens has a short watchdog. |
| slow | A new models' process does not get going. |

Opening a model whose file holds CRASHES aborts the process, and one with FAULTS breaks the GPU.
"""

import os
import resource
import sys
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import asynctrt
from asynctrt.backends.cpu import CpuSlot
from asynctrt.backends.tensorrt.slot import GpuSlot
from asynctrt.cli.main import app
from asynctrt.server.processes import models

CRASHES, FAULTS = "crashes at load", "faults at load"


def main(folder, target, *arguments):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    models.main = partial(steered_models, Path(folder), target)
    app(list(arguments))


def steered_models(folder, target, *arguments):
    def break_the_gpu():
        driver.sticky = driver.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS

    def steer(kind, done):
        def steered(slot):
            if (folder / "fault").exists():
                (folder / "fault").unlink()
                break_the_gpu()
            return not (folder / "hold").exists() and done(slot)

        kind.done = steered

    def open_pool(path, real=asynctrt.open_pool, **options):
        content = path.read_bytes() if isinstance(path, Path) and path.is_file() else b""
        if CRASHES.encode() in content:
            os.abort()
        if FAULTS.encode() in content:
            break_the_gpu()
        if has_no_gpu:
            raise asynctrt.DeviceError("there is no GPU")
        return real(path, **options, watchdog=0.1 if (folder / "impatient").exists() else None)

    while (folder / "slow").exists():
        time.sleep(0.01)
    has_no_gpu = (folder / "no-gpu").exists()
    asynctrt.open_pool = open_pool
    for kind in (CpuSlot, GpuSlot):
        steer(kind, kind.done)
    simulation = nullcontext()
    if target == "simulated":
        from tests.simulation.install import simulate

        simulation = simulate("tensorrt_rtx")
    with simulation as driver:
        models.main(*arguments)
        if driver is not None and driver.violations:
            print("Violations:", driver.violations, flush=True)
        os._exit(0)


if __name__ == "__main__":
    from tests.server import launch  # So that its functions pickle under that name.

    launch.main(*sys.argv[1:])

"""The deployment and the stage, with ways to make them wait, break and die."""

import os
import signal
from contextlib import suppress

from ray import serve

from asynctrt.backends.cpu import CpuBackend
from asynctrt.ray import PoolDeployment, PoolStage
from tests.serving.conftest import Gate, crash_the_dispatcher


class Replica(PoolDeployment.func_or_class):
    async def hold(self):
        self.gate, run = Gate(), CpuBackend.run
        self.gate.open.clear()
        CpuBackend.run = lambda *arguments: self.gate.open.wait() and run(*arguments)

    async def release(self):
        self.gate.open.set()

    async def crash(self):
        crash_the_dispatcher()

    async def process(self):
        return os.getpid()


SteerableDeployment = serve.deployment(
    Replica, max_ongoing_requests=PoolDeployment.max_ongoing_requests
)


class DoomedStage(PoolStage):
    """The first worker to finish a sixth batch, halfway through a block, kills itself."""

    def __init__(self, folder, *arguments, **options):
        super().__init__(*arguments, **options)
        self.mark, self.batches = folder / "killed", 0

    def __call__(self, batch):
        outputs = super().__call__(batch)
        self.batches += 1
        if self.batches == 6:
            with suppress(FileExistsError):
                with self.mark.open("x") as file:
                    file.write(str(os.getpid()))
                os.kill(os.getpid(), signal.SIGKILL)
        return outputs

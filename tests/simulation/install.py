"""Putting the simulation under the package, and checking afterwards that it was used well."""

import gc
import sys
from contextlib import contextmanager

import pytest

from asynctrt.backends.tensorrt import library, overlap
from asynctrt.cuda import device, driver, fault
from asynctrt.memory import blocks, fence, kernels, reclaim

VERSIONS = {"tensorrt": "10.16.1", "tensorrt_rtx": "1.4.0", "tensorrt_lean": "11.4.0"}
RTX = pytest.mark.parametrize("simulated", ["tensorrt_rtx"], indirect=True)
FLAVOURS = pytest.mark.parametrize("simulated", ["tensorrt", "tensorrt_rtx"], indirect=True)


def forget():
    for cached in (driver.api, library.load_library, blocks._warn_once):
        cached.cache_clear()
    device.opened.clear()
    fence.spare_events.clear()


def forget_the_fault(simulated):
    """Destruct what a real process would keep to its end. How that is done is no violation."""
    earlier = len(simulated.violations)
    fault.seen.clear()
    fault.kept.clear()
    del simulated.violations[earlier:]


def release_everything():
    """Also what is otherwise kept for the life of the process."""
    reclaim.flush()
    with reclaim._doing_slow_jobs:
        while blocks.heaps:
            gpu, heap = blocks.heaps.popitem()
            with gpu:
                heap.close()
        while kernels.modules:
            gpu, module = kernels.modules.popitem()
            with gpu:
                driver.release("cuModuleUnload", module.handle)


def leaks(simulated):
    """What is still allocated once the GPUs are idle and the garbage has been collected."""
    simulated.loop_thread, simulated.held, simulated.faults = None, False, {}
    simulated.sticky = None
    forget_the_fault(simulated)
    for gpu in device.opened.values():
        with gpu:
            driver.call("cuCtxSynchronize")
    for _ in range(3):
        reclaim.flush()
        reclaim.flush()  # The first may have dropped something whose own end queues a job.
        if len(simulated.live) <= 2 * len(blocks.heaps) + len(kernels.modules):
            break
        gc.collect()
    release_everything()
    return simulated.live


@contextmanager
def simulate(package="tensorrt"):
    bindings = pytest.importorskip("cuda.bindings")
    from tests.simulation import tensorrt
    from tests.simulation.driver import GLOBAL, Driver

    if device.opened:  # A real GPU's memory must not be freed through the simulation.
        gc.collect()
        release_everything()
    simulated = Driver()
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(library.PACKAGE_VARIABLE, raising=False)
        patch.setattr(bindings, "driver", simulated)
        patch.setattr(overlap, "perf_counter", lambda: simulated.clock)  # Or batches would vary.
        for name in library.PACKAGES:
            patch.setitem(sys.modules, name, tensorrt if name == package else None)
        patch.setattr(tensorrt, "__version__", VERSIONS.get(package))
        tensorrt.reset(simulated, package, VERSIONS.get(package))
        forget()
        try:
            yield simulated
        finally:
            leaked = leaks(simulated)
            forget()
    assert simulated.violations == [], simulated.violations
    assert leaked == {}, leaked
    assert simulated.contexts == []
    assert simulated.capture_mode == GLOBAL

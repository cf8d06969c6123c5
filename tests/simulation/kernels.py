"""What each kernel does. Each reads its argument at launch and returns the work."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

import asynctrt.vision
from asynctrt.memory.state_mover import ARGUMENT
from asynctrt.vision.kernel import IMAGE, SOURCE, STYLE


def strided_copy(driver, grid, argument):
    words = list((ctypes.c_int64 * 102).from_address(argument))
    target, source, value, width, count, rank = words[:6]
    axes = np.array(words[6 : 6 + 3 * rank], np.int64).reshape(rank, 3)[::-1]
    dtype = np.dtype(f"i{width}")

    def elements(address, strides):
        reaches = (axes[:, 0] - 1) * strides
        low, high = int(reaches[reaches < 0].sum()), int(reaches[reaches > 0].sum()) + width
        memory = driver.memory(address + low, high - low)
        return np.ndarray(tuple(axes[:, 0]), dtype, memory, -low, tuple(strides))

    def work():
        to = elements(target, axes[:, 1])
        origin = elements(source, axes[:, 2]) if source else np.array(value, dtype)
        if np.shares_memory(to, origin) or to.size != count:
            driver.violations.append("a kernel's threads race, or miss elements")
        to[...] = origin

    return work


def copy_pieces(driver, grid, argument):
    words = (ctypes.c_int64 * 384).from_address(argument)[: 3 * grid[1]]

    def work():
        for target, source, size in zip(words[::3], words[1::3], words[2::3], strict=True):
            driver.memory(target, size)[:] = driver.memory(source, size)

    return work


def move_state(driver, grid, argument):
    job = np.frombuffer(ctypes.string_at(argument, ARGUMENT.itemsize), ARGUMENT)[0]

    def runs(address, shape, strides):
        reach = 1 + sum(
            (length - 1) * stride for length, stride in zip(shape, strides, strict=True)
        )
        return np.ndarray(shape, np.uint8, driver.memory(address, reach), 0, strides)

    def move(index, tensor):
        address, offset, slice_size, outer, middle, full, inner, *strides, row = tensor.item()
        start, length = (job[name][index].item() for name in ("start", "length"))
        start, length = (start, length) if slice_size else (0, 1)
        if start + length > full:
            driver.violations.append("a state that overruns its batch's tensor")
        if outer * middle * full * inner:
            address += (job["first_row"].item() + index) * row
            batched = runs(address, (outer, middle, full, inner), (*strides, 1))
            if job["is_gather"]:
                batched[...] = 0
            if length:
                page = (job["pages"] + job["page"][index] * job["page_size"]).item() + offset
                steps = (middle * inner, inner, slice_size, 1)
                paged = runs(page, (outer, middle, length, inner), steps)
                own = batched[:, :, start : start + length]
                np.copyto(*((own, paged) if job["is_gather"] else (paged, own)))

    def work():
        for block in range(grid[1]):
            move(block // job["count"].item(), job["tensors"][block % job["count"]])

    return work


@functools.cache
def compiled_warp():
    """The real source, built for the host."""
    compiler = shutil.which("c++") or pytest.skip("simulating the warp needs a C++ compiler")
    source, include = Path(__file__).with_name("warp.cpp"), Path(asynctrt.vision.__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "warp.so")
        flags = ["-O1", "-shared", "-fPIC", "-fno-strict-aliasing"]
        subprocess.run([compiler, *flags, "-I", include, source, "-o", library], check=True)
        return ctypes.CDLL(str(library))


def warp(driver, grid, argument):
    library = compiled_warp()
    batch = ctypes.string_at(argument, library.argument_size())
    *steps, width, height, planes, _, _, _, item_size = STYLE.unpack_from(batch)[:10]
    size = width * height * planes * item_size
    reach = (1 + int(np.dot(steps, [planes - 1, height - 1, width - 1]))) * item_size

    def work():
        for index in range(grid[1]):
            fields = SOURCE.unpack_from(batch, STYLE.size + index * SOURCE.size)
            (target, image, first), kind = fields[:3], fields[9]
            for address, length in (target, reach), (image, size):
                if address:
                    driver.memory(address, length)
            if kind == IMAGE.kind:
                driver.memory(first, size)
            read = (ctypes.c_uint64 * 2)()
            library.run(batch, grid[0], index, read)
            if read[1]:
                memory, _ = driver.find(first)
                driver.memory(read[0], read[1] - read[0], on_host=memory and memory.ordinal is None)
                driver.frame_reads.append(tuple(read))

    return work

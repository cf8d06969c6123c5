"""What each kernel does, in numpy. Each reads its argument at launch and returns the work."""

import ctypes

import numpy as np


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

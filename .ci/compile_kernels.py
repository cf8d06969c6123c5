"""Compiles kernels.cu into kernels.ptx, or with --check fails if that would change it.

A driver refuses PTX that is newer than itself, so this takes NVRTC 11.8, whose PTX every CUDA 12
and 13 driver reads. cuda-python loads only the NVRTC of its own version, hence ctypes.
"""

import argparse
import ctypes
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "asynctrt" / "memory" / "kernels.cu"
TARGET = SOURCE.with_suffix(".ptx")
HEADER = b"// Generated from kernels.cu by `make kernels`. Do not edit.\n"


def compile_to_ptx(folder: Path) -> bytes:
    ctypes.CDLL(str(next(folder.rglob("libnvrtc-builtins.so.*"))))  # NVRTC opens it by name.
    nvrtc = ctypes.CDLL(str(next(folder.rglob("libnvrtc.so.*"))))
    program = ctypes.c_void_p()

    def call(name: str, *arguments: object) -> None:
        if status := getattr(nvrtc, name)(*arguments):
            sys.exit(f"{name} failed with status {status}")

    def read(what: str) -> bytes:
        size = ctypes.c_size_t()
        call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        call(f"nvrtcGet{what}", program, content)
        return content.value

    source, name = SOURCE.read_bytes(), SOURCE.name.encode()
    call("nvrtcCreateProgram", ctypes.byref(program), source, name, 0, None, None)
    options = (ctypes.c_char_p * 1)(b"--gpu-architecture=compute_52")
    if nvrtc.nvrtcCompileProgram(program, len(options), options):
        sys.exit(read("ProgramLog").decode())
    ptx = read("PTX")
    return HEADER + ptx[ptx.index(b".version") :].rstrip() + b"\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nvrtc", type=Path, help="where nvidia-cuda-nvrtc-cu11 is installed")
    parser.add_argument("--check", action="store_true")
    given = parser.parse_args()
    compiled = compile_to_ptx(given.nvrtc)
    if not given.check:
        TARGET.write_bytes(compiled)
    elif TARGET.read_bytes() != compiled:
        sys.exit(f"{TARGET.name} is not what {SOURCE.name} compiles to; run `make kernels`")

"""Whether CUDA has faulted in this process, and keeping alive what must not be destructed."""

import ctypes

seen: set[str] = set()
"""The sticky errors that the driver has reported."""
kept: list[object] = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))  # So that it outlives the interpreter.


def keep_if_faulted(*owners: object) -> None:
    """TensorRT-RTX can crash in a destructor after a fault. The GPU's memory is lost anyway."""
    if seen:
        kept.extend(owners)

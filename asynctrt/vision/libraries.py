"""The optional libraries that read pictures, imported when a file first needs them."""

import functools
import importlib
from typing import Any

from asynctrt.errors import DeviceError, pip_install


@functools.cache
def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise DeviceError(f"reading pictures needs {name}; {pip_install('images')}") from error


def pillow() -> Any:
    return library("PIL.Image")

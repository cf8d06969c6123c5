"""`asynctrt build`."""

import inspect
import time
from pathlib import Path
from typing import Annotated

import typer

from asynctrt.backends.tensorrt.library import load_library
from asynctrt.builder import build
from asynctrt.cli import flags
from asynctrt.cli.output import explaining_failure, show
from asynctrt.options import DECLARATIONS
from asynctrt.spec import format_size


@flags.with_pool_flags(without=DECLARATIONS.keys() - inspect.signature(build).parameters.keys())
def command(
    model: Annotated[Path, typer.Argument(help="An ONNX model.", show_default=False)],
    output: Annotated[Path, typer.Option("--output", "-o", help="The engine to write.")],
    pool: flags.PoolFlags,
    as_json: flags.AsJson = False,
) -> None:
    """Build an engine from ONNX. With TensorRT-RTX this needs no GPU, unless it is refittable."""
    with explaining_failure(as_json):
        start = time.perf_counter()
        size = len(build(model, output, **pool))
        seconds, library = time.perf_counter() - start, str(load_library())
        fields = {"engine": str(output), "bytes": size, "seconds": seconds, "tensorrt": library}
        text = f"Wrote {output}: {format_size(size)}, built by {library} in {seconds:.1f} s"
        show(as_json, fields, text)

"""The checked arguments of `open_pool` and `build` that a backend needs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from asynctrt.backends.steps import Steps
from asynctrt.findings import Findings
from asynctrt.runtime.progress import Progress
from asynctrt.spec import Buckets, Shape, State


@dataclass(frozen=True)
class ShapeRange:
    """For a shape tensor, it is a range of values."""

    min: Shape
    opt: Shape | None
    max: Shape


@dataclass(frozen=True, kw_only=True)
class Options:
    device: str = "auto"
    streams: int | None = None
    max_batch: int | None = None
    profiles: tuple[dict[str, ShapeRange], ...] = ({},)
    """From `profiles=`, or the one from `shapes=`."""
    axes: Mapping[str, tuple[int, int | None, int]] = field(default_factory=dict)
    batch_axes: Mapping[str, int | None] = field(default_factory=dict)
    buckets: Buckets | Literal[False] | None = None
    frees_rows: bool = True
    """Whether an export that is fixed at one row may be rewritten to take more."""
    tunes: bool = True
    """Whether the pool may choose the default batch size, and add profiles."""
    adds_profiles: bool = True
    fewest_rows: int = 1
    """The default batch size is not lowered past this."""
    findings: Findings | None = None
    """Loading fills this in, from the graph, the engine, or else the shapes alone."""
    steps: Steps = field(default_factory=Steps)
    state: State | None = None
    max_sequences: int | None = None
    graphs: bool = True
    memory_limit: int | None = None
    precision: str | None = None
    refittable: bool = False
    workspace: int | None = None
    plugins: tuple[Path, ...] = ()
    allow_engine_code: bool = False
    cache: Path | None = None
    cache_limit: int = 0
    shape_memory_limit: int = 8 << 30
    progress: Progress = field(default_factory=Progress)

    @property
    def ordinal(self) -> int:
        """The GPU's number, which is 0 unless `device` names one."""
        return int(self.device.partition(":")[2] or 0)

"""Every option of `open_pool` and `build`, declared once.

The commands' flags and the cache's keys follow from these fields, and a test holds the public
signatures to them.

To add one, add the field, use it, and name it in `open_pool` and docs/api.md.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from asynctrt.cache import Cache
from asynctrt.errors import InputError
from asynctrt.graph.models import Exporting
from asynctrt.graph.steps import Chains
from asynctrt.options import checks
from asynctrt.runtime.progress import Progress
from asynctrt.spec import AxisRange, Buckets, ShapeRange, State

Effect: TypeAlias = Literal["plan", "engine"]
"""An option shapes the engine by way of the plan's ranges and rewrites, or else directly."""


class Declaration(NamedTuple):
    default: object
    check: Callable[[str, Any], Any]
    """From the option's name and what was passed, to the field's value or an InputError."""
    effect: Effect | None
    help: str
    """For its flag. An option with none has no flag."""


def _option(default: object, check: Any, effect: Effect | None = None, help: str = "") -> Any:
    return field(metadata={"declared": Declaration(default, check, effect, help)})


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments once they are checked. `Options.of` makes one."""

    device: tuple[str, ...] = _option(
        "auto", checks.devices, help="auto, cpu, cuda or cuda:N. Repeat it for several GPUs."
    )
    example: object = _option(None, checks.example)
    pooling: str | None = _option(None, checks.pooling, help="For text: mean, cls or last.")
    streams: int | None = _option(None, checks.count, help="Batches that run at once.")
    max_batch: int | None = _option(None, checks.count, "plan", "The most rows in one launch.")
    shapes: Mapping[str, ShapeRange] | None = _option(None, checks.shapes, "plan")
    batching: bool | Literal["declared"] | None = _option(
        None, checks.batching, "plan", "Merge requests. By default, where that is safe."
    )
    graphs: bool = _option(True, checks.flag)
    max_queue: int | None = _option(
        None,
        partial(checks.count, least=0),
        help="Waiting requests for a model, past which it answers 429.",
    )
    memory_limit: int | None = _option(
        None, checks.size, "plan", "The most memory for a pool, such as 2GiB."
    )
    profiles: tuple[Mapping[str, ShapeRange], ...] | None = _option(
        None, checks.profiles, "plan", "The smallest shapes. Repeat the three for more profiles."
    )
    axes: Mapping[str, AxisRange] = _option(
        None, checks.axes, "plan", "Ranges by axis name, as min:[opt:]max."
    )
    batch_axes: Mapping[str, int | None] = _option(
        None, checks.batch_axes, "plan", "A tensor's batch axis, or none for a shared input."
    )
    buckets: Buckets | Literal[False] | None = _option(
        None, checks.buckets, "plan", "The lengths to pad to, or off to never pad."
    )
    before: Chains = _option(
        None, checks.steps, "plan", "For an input: an ONNX file, or 'pixels(scale=1/255)'."
    )
    after: Chains = _option(
        None, checks.steps, "plan", "For an output: an ONNX file, or a step such as 'top_k(5)'."
    )
    state: State | None = _option(None, checks.state, "plan", "An output that feeds the next step.")
    max_sequences: int | None = _option(None, checks.count, help="How many may be open.")
    precision: str | None = _option(None, checks.precision, "engine", "Convert ONNX to fp16.")
    refittable: bool = _option(False, checks.flag, "engine", "Allow pool.refit.")
    workspace: int | None = _option(
        None, checks.size, "engine", "The most scratch memory for a layer, such as 2GiB."
    )
    plugins: tuple[Path, ...] = _option((), checks.plugins, "engine", "A plugin library.")
    allow_engine_code: bool = _option(
        False, checks.flag, help="Run host code that the engine carries."
    )
    check: bool = _option(True, checks.flag, help="Compare the engine with ONNX Runtime.")
    fallback: bool = _option(
        True, checks.flag, help="Run what TensorRT refuses or gets wrong in ONNX Runtime."
    )
    cache: Cache | None = _option(True, checks.cache)
    progress: Progress = _option(False, checks.progress)
    grace: float | None = _option(None, partial(checks.seconds, zero=True))
    watchdog: float | None = _option(None, checks.seconds)
    nvtx: bool = _option(False, checks.flag)

    # A pool sets these for the stages that it runs in ONNX Runtime.
    takes_any_size: bool = False
    """Whether an axis that has no range may be of any length."""
    beside_gpu: int | None = None
    """The GPU for ONNX Runtime's CUDA provider, if that is installed."""

    @classmethod
    def of(cls, **given: Any) -> "Options":
        """From some of `open_pool`'s arguments."""
        options = cls(
            **{
                name: declared.check(name, given.get(name, declared.default))
                for name, declared in DECLARATIONS.items()
            }
        )
        if options.state is None and options.max_sequences is not None:
            raise InputError(
                "max_sequences= needs state=, which links the model's outputs to inputs"
            )
        if options.shapes is not None and options.profiles is not None:
            raise InputError("pass shapes= for one profile, or profiles= for several, but not both")
        return options

    @property
    def ranges(self) -> tuple[Mapping[str, ShapeRange], ...]:
        """For each profile, whether `shapes=` or `profiles=` gave them."""
        return self.profiles or (self.shapes or {},)

    @property
    def states_ranges(self) -> bool:
        has_lengths = bool(self.buckets and self.buckets.lengths)
        return bool(has_lengths or self.shapes or self.axes or self.profiles)

    @property
    def exporting(self) -> Exporting:
        return Exporting(self.example, self.ranges, self.cache)

    def having(self, *effects: Effect) -> dict[str, object]:
        """The values of the options with these effects, for a key."""
        names = (name for name, declared in DECLARATIONS.items() if declared.effect in effects)
        return {name: getattr(self, name) for name in names}


DECLARATIONS: Mapping[str, Declaration] = {
    f.name: f.metadata["declared"] for f in fields(Options) if f.metadata
}

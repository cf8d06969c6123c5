"""How the command was told to load its models. It must pickle, to reach their process."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asynctrt.server.models.options import Declared


@dataclass(frozen=True)
class Policy:
    flags_for: Callable[[Path], Mapping[str, Any]]
    """The options of `open_pool` for a file. This and the next are called in a thread."""
    shapes_of: Callable[[Path], Declared]
    gpu_has_faulted: Callable[[], bool]
    """In this process, even if no pool is left to say so."""
    is_strict: bool
    """Whether a model that did not load keeps the server from being ready."""
    is_lazy: bool
    budget: int | None
    poll: float | None
    patience: float
    """How long a load waits for room in the budget."""

"""How the command was told to load its models. It must pickle, to reach their process."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asynctrt import TensorSpec
from asynctrt.server.cuda_regions import SharedOnGpu
from asynctrt.server.logs import Logs
from asynctrt.server.models.options import Declared


@dataclass(frozen=True)
class Policy:
    flags_for: Callable[[str, Path | bytes | None], Mapping[str, Any]]
    """The options of `open_pool` for a model. This and the next four are called in a thread."""
    shapes_of: Callable[[Path | bytes], Declared]
    export: Callable[[Path, Sequence[TensorSpec], Sequence[str]], bytes]
    """ONNX from a file of torch's, with these inputs and outputs."""
    has_a_gpu: Callable[[], bool]
    open_shared: Callable[[bytes, int, int], SharedOnGpu]
    """From a handle, a GPU's number and a size."""
    gpu_has_faulted: Callable[[], bool]
    """In this process, even if no pool is left to say so."""
    is_strict: bool
    """Whether a model that did not load keeps the server from being ready."""
    is_lazy: bool
    budget: int | None
    poll: float | None
    patience: float
    """How long a load waits for room in the budget."""
    python_timeout: float
    logs: Logs

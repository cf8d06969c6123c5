"""A config as the options of `open_pool`. The command's own flags win."""

from collections.abc import Mapping
from typing import Any

from asynctrt import ModelError, State
from asynctrt.server.models.config import FILE_NAME, Config
from asynctrt.server.schema import InstanceGroup

Declared = Mapping[str, tuple[int, ...]]
"""The shapes of an ONNX graph's inputs. An engine has none to give."""

_DEFAULT_ROWS = 32
_DEFAULT_QUEUE = 4096


def pool_options(config: Config, flags: Mapping[str, Any], declared: Declared) -> dict[str, Any]:
    message = config.message
    options = _placement(message.instance_group)
    if message.max_batch_size:
        options |= {"max_batch": message.max_batch_size, "batching": "declared"}
    options["max_queue"] = queue_limit(message, flags)
    if states := message.sequence_batching.state:
        options["state"] = State({own.output_name: own.input_name for own in states})
        if most := message.sequence_batching.oldest.max_candidate_sequences:
            options["max_sequences"] = most * options.get("streams", 1)
    most_rows = flags.get("max_batch") or message.max_batch_size
    if "profiles" not in flags and (shapes := _shapes(message, most_rows, declared)):
        options["shapes"] = shapes
    return {**options, **flags}


def queue_limit(message: Any, flags: Mapping[str, Any]) -> int:
    own = message.dynamic_batching.default_queue_policy.max_queue_size
    return int(flags.get("max_queue") or own or _DEFAULT_QUEUE)


def _placement(groups: Any) -> dict[str, Any]:
    if not groups:
        return {}
    on_cpu = {group.kind == InstanceGroup.KIND_CPU for group in groups}
    if len(on_cpu) > 1:
        raise ModelError(f"{FILE_NAME}: instance_group has both KIND_CPU and GPUs; choose one")
    counts: dict[int | None, int] = {}
    for group in groups:
        for gpu in group.gpus or [None]:
            counts[gpu] = counts.get(gpu, 0) + max(group.count, 1)
    options: dict[str, Any] = {}
    if any(group.count for group in groups):
        options["streams"] = max(counts.values())
    if gpus := [f"cuda:{gpu}" for gpu in counts if gpu is not None]:
        options["device"] = gpus
    elif True in on_cpu:
        options["device"] = "cpu"
    elif any(group.kind == InstanceGroup.KIND_GPU for group in groups):
        options["device"] = "cuda"
    return options


def _shapes(message: Any, most_rows: int, declared: Declared) -> dict[str, Any] | None:
    """An axis that is free in the graph needs no range, if the config fixes it."""
    rows = (-1,) * bool(message.max_batch_size)
    given = {
        own.name: (*rows, *(own.reshape.shape if own.HasField("reshape") else own.dims))
        for own in message.input
        if not own.is_shape_tensor
    }
    given |= {own.input_name: (*rows, *own.dims) for own in message.sequence_batching.state}
    for own in message.sequence_batching.control_input:
        given[own.name] = (*rows, *map(abs, declared.get(own.name, ())[len(rows) :]))
    shapes = {}
    for name, shape in given.items():
        graphs = declared.get(name, (0,))
        has_no_rank = not graphs and shape not in ((), (1,))
        is_narrowed = -1 in graphs[1:] or (graphs[:1] == (-1,) and shape[:1] != (-1,))
        if shape and -1 not in shape[1:] and (is_narrowed or has_no_rank):
            firsts = (1, most_rows or _DEFAULT_ROWS) if shape[0] < 0 else shape[:1] * 2
            shapes[name] = [(first, *shape[1:]) for first in firsts]
    return shapes or None

"""A model's metadata, config and statistics, with the fields that Triton gives."""

from typing import Any

from asynctrt import Timing
from asynctrt.server.calls import TEXT
from asynctrt.server.models.config import BACKENDS, ENSEMBLE, ONNX, PLAN, PYTHON, as_plain
from asynctrt.server.models.served import ServedModel
from asynctrt.server.schema import DATA_TYPES, InstanceGroup, ModelConfig

_NO_TIME = {"count": 0, "ns": 0}


def metadata(model: ServedModel, versions: list[str]) -> dict[str, Any]:
    inputs, outputs = (
        [
            {"name": name, "datatype": own.datatype, "shape": list(own.shape)}
            for name, own in ports.items()
        ]
        for ports in (model.interface.inputs, model.interface.outputs)
    )
    own = {"name": model.name, "versions": versions, "platform": _platform(model)}
    return {**own, "inputs": inputs, "outputs": outputs}


def config(model: ServedModel) -> dict[str, Any]:
    """The file's, completed from the pool."""
    servable, interface = model.servable, model.interface
    (message := ModelConfig()).CopyFrom(model.config.message)
    message.name, message.max_batch_size = model.name, interface.max_rows
    message.platform, message.backend = _platform(model), BACKENDS[_platform(model)]
    for listed, ports in ((message.input, interface.inputs), (message.output, interface.outputs)):
        known = {own.name: own for own in listed}
        for name, port in ports.items():
            own = known.get(name) or listed.add(
                name=name, dims=port.shape[bool(interface.max_rows) :]
            )
            if name not in known and port.inner is not None:
                own.reshape.SetInParent()
            own.data_type = DATA_TYPES.values_by_name[
                f"TYPE_{port.datatype.replace(TEXT, 'STRING')}"
            ].number
    if not message.HasField("version_policy"):
        message.version_policy.latest.num_versions = 1
    if model.platform in (PYTHON, ENSEMBLE):
        return as_plain(message)
    if interface.needs_a_sequence:
        message.sequence_batching.SetInParent()
    elif interface.max_rows:
        message.dynamic_batching.SetInParent()
    gpus = [int(device.removeprefix("cuda:")) for device in servable.devices if device != "cpu"]
    del message.instance_group[:]
    kind = InstanceGroup.KIND_GPU if gpus else InstanceGroup.KIND_CPU
    message.instance_group.add(name=model.name, kind=kind, count=servable.streams, gpus=gpus)
    if servable.metadata and "metadata" not in message.parameters:
        # Ultralytics reads this with `ast.literal_eval`.
        message.parameters["metadata"].string_value = repr(dict(servable.metadata))
    return as_plain(message)


def statistics(model: ServedModel) -> dict[str, Any]:
    """Triton charges each request its batch's time. Here that is the mean batch's."""
    own = model.servable.statistics()

    def charged(count: int) -> dict[str, Any]:
        phases = {"input": own.copy_in_time, "infer": own.compute_time, "output": own.copy_out_time}
        return {f"compute_{name}": _duration(timing, count) for name, timing in phases.items()}

    failed = own.failed + own.cancelled + own.timed_out + own.overloaded + own.invalid
    return {
        "name": model.name,
        "version": model.version,
        "last_inference": round(model.last_inference * 1000),
        "inference_count": own.rows,
        "execution_count": own.batches,
        "inference_stats": {
            "success": _duration(own.request_time, own.answered),
            "fail": {"count": failed, "ns": 0},
            "queue": _duration(own.queue_time, own.answered),
            **charged(own.answered),
            "cache_hit": _NO_TIME,
            "cache_miss": _NO_TIME,
        },
        "batch_stats": [
            {"batch_size": rows, **charged(n)} for rows, n in sorted(own.batch_sizes.items())
        ],
        "memory_usage": [
            {
                "type": "CPU" if device == "cpu" else "GPU",
                "id": int(device.partition(":")[2] or 0),
                "byte_size": model.servable.memory.total,
            }
            for device in model.servable.devices
        ],
    }


def _duration(timing: Timing, count: int) -> dict[str, int]:
    return {"count": count, "ns": round(timing.total / max(timing.count, 1) * count * 1e9)}


def _platform(model: ServedModel) -> str:
    return model.platform or (ONNX if model.servable.devices == ("cpu",) else PLAN)

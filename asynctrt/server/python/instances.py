"""Starting a Python model's instances, replacing any that ends, and finalizing them."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from asynctrt import ModelError
from asynctrt.server.models.config import PYTHON, as_plain
from asynctrt.server.models.options import queue_limit
from asynctrt.server.models.sources import Version
from asynctrt.server.processes.children import next_pause
from asynctrt.server.python.model import PythonModel
from asynctrt.server.python.process import Process, Setting
from asynctrt.server.schema import InstanceGroup, ModelConfig

__all__ = ["Setting", "open_python"]

logger = logging.getLogger(__name__)

_MOST_INSTANCES = 256


@asynccontextmanager
async def open_python(
    name: str, source: Version, flags: Mapping[str, Any], has_a_gpu: bool, setting: Setting
) -> AsyncIterator[PythonModel]:
    config = _with_defaults(name, source, has_a_gpu)
    instances = _Instances(source, _arguments(name, source, config), setting)
    try:
        firsts = await _all([instances.imported(own) for own in instances.arguments])
        if completed := await firsts[0].ask("auto_complete_config", json.dumps(as_plain(config))):
            try:
                config = json_format.Parse(completed, ModelConfig())
            except json_format.ParseError as error:
                raise ModelError(f"auto_complete_config gave a bad config: {error}") from None
        model = PythonModel(name, config, len(firsts), queue_limit(config, flags))
        await instances.serve(model, firsts)
        yield model
    finally:
        await instances.close()


class _Instances:
    def __init__(self, source: Version, arguments: list[dict[str, str]], setting: Setting) -> None:
        self._source, self.arguments, self._setting = source, arguments, setting
        self._processes: set[Process] = set()
        self._keepers: list[asyncio.Task[None]] = []

    async def imported(self, arguments: dict[str, str]) -> Process:
        try:
            self._processes.add(process := Process(arguments["model_instance_name"], self._setting))
        except OSError as error:
            raise ModelError(f"cannot start a process: {error}") from None
        try:
            await process.ask("import", str(self._source.path), arguments)
        except ModelError:
            await self._stop(process)
            raise
        return process

    async def serve(self, model: PythonModel, firsts: list[Process]) -> None:
        await _all([self._initialize(model, own) for own in firsts])
        pairs = zip(firsts, self.arguments, strict=True)
        self._keepers = [asyncio.create_task(self._keep(model, *own)) for own in pairs]

    async def close(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)
        await _all(list(map(self._stop, self._processes)))

    async def _initialize(self, model: PythonModel, process: Process) -> None:
        try:
            await process.ask("initialize", json.dumps(as_plain(model.config)))
        except ModelError:
            await self._stop(process)
            raise
        model.add(process)

    async def _keep(self, model: PythonModel, process: Process, arguments: dict[str, str]) -> None:
        pause = 0.0
        while True:
            began, why = time.monotonic(), await asyncio.shield(process.ending)
            model.remove(process, why)
            self._processes.discard(process)
            while why:
                pause = next_pause(PYTHON, pause, time.monotonic() - began)
                logger.warning("instance %r %s; starting another in %g s", process.name, why, pause)
                self._setting.note_restart()
                await asyncio.sleep(pause)
                began = time.monotonic()
                try:
                    await self._initialize(model, process := await self.imported(arguments))
                    why = ""
                except ModelError as error:
                    model.could_not_start(str(error))
                    why = f"did not start: {error}"

    async def _stop(self, process: Process) -> None:
        try:
            if process.is_up:
                with suppress(ModelError):  # Its own log has the cause.
                    await process.ask("finalize")
        finally:
            self._processes.discard(process)
            await process.stop()


async def _all(work: list[Any]) -> list[Any]:
    """Each is seen to its end, so that none is left running when one fails."""
    results = await asyncio.gather(*work, return_exceptions=True)
    if error := next((own for own in results if isinstance(own, BaseException)), None):
        raise error
    return results


def _with_defaults(name: str, source: Version, has_a_gpu: bool) -> Any:
    (config := ModelConfig()).CopyFrom(source.config.message)
    config.name, config.backend = name, PYTHON
    config.default_model_filename = config.default_model_filename or source.path.name
    if not config.HasField("version_policy"):
        config.version_policy.latest.num_versions = 1
    for number, group in enumerate(config.instance_group):
        group.name = group.name or f"{name}_{number}"
    for group in config.instance_group or [config.instance_group.add(name=name)]:
        group.count = max(group.count, 1)
        if group.kind in (InstanceGroup.KIND_AUTO, InstanceGroup.KIND_GPU):
            group.kind = InstanceGroup.KIND_GPU if has_a_gpu else InstanceGroup.KIND_CPU
            group.gpus[:] = (list(group.gpus) or [0]) * has_a_gpu
    if sum(own.count * (len(own.gpus) or 1) for own in config.instance_group) > _MOST_INSTANCES:
        raise ModelError(f"instance_group may have at most {_MOST_INSTANCES} instances")
    return config


def _arguments(name: str, source: Version, config: Any) -> list[dict[str, str]]:
    """What `initialize` gets, for each instance."""
    depth = len(Path(config.default_model_filename).parts)
    return [
        {
            "model_instance_kind": as_plain(group)["kind"].removeprefix("KIND_"),
            "model_instance_name": f"{group.name}_{number}",
            "model_instance_device_id": str(gpu),
            "model_repository": str(source.path.parents[depth]),
            "model_version": source.number,
            "model_name": name,
        }
        for group in config.instance_group
        for number in range(group.count)
        for gpu in group.gpus or [0]
    ]

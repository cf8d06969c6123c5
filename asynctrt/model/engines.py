"""From a source to a loaded engine: read, built, or found in the cache."""

import dataclasses
import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from asynctrt.backends.options import Options
from asynctrt.backends.tensorrt.build import build_engine
from asynctrt.backends.tensorrt.engine import Engine
from asynctrt.backends.tensorrt.library import Plan
from asynctrt.cache import Cache, entry_name
from asynctrt.cuda.device import Device
from asynctrt.errors import DeviceError, ModelError
from asynctrt.findings import Edits, Findings, Tuning
from asynctrt.graph import onnx_file
from asynctrt.graph.source import Source
from asynctrt.graph.weight_files import stamp
from asynctrt.graph.weights import not_refittable
from asynctrt.memory.dtypes import BY_NAME
from asynctrt.planning.axes import assumed
from asynctrt.planning.engine_name import remembered
from asynctrt.planning.memory import check_early
from asynctrt.planning.profiles import Profiles
from asynctrt.planning.ranges import resolve_profiles
from asynctrt.spec import InputSpec

logger = logging.getLogger(__name__)

# Raise this when the same model and options would be built into another engine.
_RECIPE = 1
_FP16_RECIPE = 2
_TUNING = "tuning"  # The entries of release 5257b89 lack this note, and are used as they are.


class Kernels:
    """What TensorRT-RTX has compiled for one engine, in the cache."""

    def __init__(self, engine: Engine, cache: Cache | None, plan: Plan, use: object) -> None:
        """The engine must have no contexts yet. `use` has whatever decides the captured shapes,
        because kernels that were first compiled for one row can be wrong for more."""
        self._engine = engine
        self._cache = cache if engine.library.is_rtx else None
        self._size = 0
        if self._cache is not None:
            self._name = entry_name("runtime", use, hashlib.sha256(plan).hexdigest())
            _, saved = self._cache.read(self._name) or ({}, b"")
            self._size = len(saved) if saved and engine.restore_kernels(saved) else 0
        self.were_restored = self._size > 0

    def save(self) -> None:
        """The engine keeps them too, to begin any further runtime cache with."""
        kernels = self._engine.save_kernels() if self._engine.library.is_rtx else b""
        if self._cache is not None and len(kernels) > self._size:
            self._size = len(kernels)
            self._cache.write(self._name, {}, kernels)


class Loaded(NamedTuple):
    profiles: Profiles
    metadata: dict[str, Any]
    kernels: Kernels
    model: Any = None
    """The ONNX model with its weights, if it is to be refitted."""


def load(engine: Engine, device: Device, source: Source, options: Options) -> Loaded:
    engine.library.plugins.load(options.plugins)
    loader = _Loader(engine, device, source, options)
    return loader.from_onnx() if source.is_onnx else loader.from_plan()


class _Loader:
    def __init__(self, engine: Engine, device: Device, source: Source, options: Options) -> None:
        self._engine, self._device, self._source, self._options = engine, device, source, options
        self._cache = Cache(options.cache, options.cache_limit) if options.cache else None
        self._stack = engine.library.stack(device)
        self._refused: bytes | None = None

    def from_plan(self) -> Loaded:
        options = self._options
        if options.precision or options.workspace or len(options.profiles) > 1:
            raise ModelError(
                f"{self._source} is an engine, which is built already; precision=, workspace= "
                "and profiles= apply to ONNX"
            )
        kernels = self._load(self._source.read(), str(self._source), None)
        if self._engine.is_stripped():
            raise ModelError(
                f"{self._source} is a weight-stripped engine; open the ONNX model that it was "
                "built from, or rebuild it without --stripWeights"
            )
        if options.refittable and not self._engine.is_refittable:
            raise not_refittable()
        engine = self._engine
        options = remembered(engine.name, engine.inputs, engine.outputs, options)
        profiles = resolve_profiles(engine.inputs, options)
        return Loaded(profiles, {**profiles.findings.metadata, **self._source.metadata}, kernels)

    def from_onnx(self) -> Loaded:
        source, options = self._source, self._options
        data = source.read()  # Once, so that a file replaced meanwhile cannot get a wrong key.
        notes, files = self._survey(data)
        model = onnx_file.with_weights(source, data) if options.refittable else None
        if self._cache is None or files is None:
            plan, profiles = self._build(data)
        else:
            stamps = list(map(stamp, files))
            name, untuned = self._names(data, files)
            found = self._from_cache(self._cache, name)
            if not found and untuned != name:
                found = self._from_cache(self._cache, untuned, from_before_tuning=True)
            if found:
                return Loaded(found[0], notes, found[1], model)
            with self._cache.locked(name, options.progress):
                if found := self._from_cache(self._cache, name):
                    return Loaded(found[0], notes, found[1], model)
                plan, profiles = self._build(data)
                if list(map(stamp, files)) == stamps:
                    self._cache.write(name, {"profiles": _encode(profiles), _TUNING: 1}, plan)
        kernels = self._load(plan, f"the engine built from {source}", profiles)
        return Loaded(self._in_the_engines_order(profiles), notes, kernels, model)

    def _survey(self, data: bytes) -> tuple[dict[str, Any], list[Path] | None]:
        """The metadata, and the other files that the engine depends on if those can be known."""
        try:
            graph = onnx_file.outline(self._source, data)
        except DeviceError:  # There is no `onnx` package. External weights would show this key.
            return {}, None if b"\n\x08location\x12" in data else list(self._options.plugins)
        files = onnx_file.external_files(self._source, graph)
        found = self._options.findings or Findings()
        return {**onnx_file.metadata(graph), **found.metadata}, [*files, *self._options.plugins]

    def _names(self, data: bytes, files: Sequence[Path]) -> tuple[str, str]:
        """Its entry's, and what that would be with no tuning."""
        options = self._options
        key = (
            _RECIPE,
            self._stack,
            [hashlib.sha256(data).hexdigest(), *map(_digest, files)],
            *_ranges(options),
            (options.max_batch, options.refittable, options.workspace),
            options.precision and (options.precision, _FP16_RECIPE),
            *_departures(options),
        )
        tuning, untuned = (options.findings or Findings()).tuning, entry_name("engine", *key)
        return untuned if tuning == Tuning() else entry_name("engine", *key, tuning), untuned

    def _from_cache(
        self, cache: Cache, name: str, *, from_before_tuning: bool = False
    ) -> tuple[Profiles, Kernels] | None:
        entry = cache.read(name)
        if entry is None or entry[1] == self._refused:
            return None
        (notes, plan), findings = entry, self._options.findings or Findings()
        if from_before_tuning:
            if _TUNING in notes:  # Its options ruled tuning out, and these do not.
                return None
            findings = dataclasses.replace(findings, tuning=Tuning())
        profiles = _decode(notes["profiles"], findings)
        check_early(self._options, len(plan), profiles)
        try:
            kernels = self._load(plan, "a cached engine", profiles)
        except ModelError as error:
            logger.warning("rebuilding, because %s", str(error))
            self._refused = plan
            return None
        return self._in_the_engines_order(profiles), kernels

    def _build(self, data: bytes) -> tuple[Plan, Profiles]:
        return build_engine(self._engine.library, self._source, data, self._options, self._device)

    def _load(self, plan: Plan, label: str, profiles: Profiles | None) -> Kernels:
        check_early(self._options, len(plan), profiles)
        self._options.progress.begin("Loading the engine")
        self._engine.load(plan, label, allow_code=self._options.allow_engine_code)
        options = self._options
        limits = (options.max_batch, options.buckets is False, options.state and options.state.mask)
        use = (self._stack, *_ranges(options), *limits, *_departures(options))
        return Kernels(self._engine, self._cache, plan, use)

    def _in_the_engines_order(self, profiles: Profiles) -> Profiles:
        place = {tensor.name: index for index, tensor in enumerate(self._engine.inputs)}
        numbered = enumerate(profiles)  # The builder never saw those that max_batch left out.
        ordered = {n: sorted(p.inputs, key=lambda s: place[s.name]) for n, p in numbered}
        names = {spec.name: spec.axis_names for spec in profiles.inputs}
        inputs = [dataclasses.replace(t, axis_names=names[t.name]) for t in self._engine.inputs]
        findings = assumed(inputs, self._engine.outputs, self._options).findings or Findings()
        return Profiles(ordered, dataclasses.replace(findings, tuning=profiles.findings.tuning))


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
        return digest.hexdigest()
    except OSError as error:
        raise ModelError(f"cannot read {str(path)!r}: {error.strerror}") from error


def _ranges(options: Options) -> list[object]:
    buckets = options.buckets
    return [
        [{name: dataclasses.astuple(r) for name, r in p.items()} for p in options.profiles],
        (buckets.lengths, buckets.axis, sorted(buckets.pad or ())) if buckets else None,
    ]


def _departures(options: Options) -> list[object]:
    """Whatever else decides the graph or the ranges. For most models there is nothing."""
    found = options.findings or Findings()
    plan = found.padding
    more = (
        found.edits != Edits() and dataclasses.asdict(found.edits),
        dict(options.axes),
        {name: axis for name, axis in found.batch_axes.items() if axis} | {**options.batch_axes},
        found.most_rows,
        plan and plan.asked and not plan.applies and plan.shortest,
    )
    return [more] if any(more) else []


def _encode(profiles: Profiles) -> list[list[dict[str, Any]]]:
    return [[vars(s) | {"dtype": s.dtype.name} for s in profile.inputs] for profile in profiles]


def _decode(encoded: list[list[dict[str, Any]]], findings: Findings) -> Profiles:
    def decode(fields: dict[str, Any]) -> InputSpec:
        fields = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
        fields["dtype"] = BY_NAME[fields["dtype"]]
        return InputSpec(**fields)

    return Profiles({n: list(map(decode, specs)) for n, specs in enumerate(encoded)}, findings)

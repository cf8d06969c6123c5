"""Whether one model can stand in for another, for every request that the pool would accept."""

from collections.abc import Iterator, Sequence

from asynctrt.errors import ModelError
from asynctrt.model.loaded import LoadedModel
from asynctrt.planning.profiles import Profile
from asynctrt.planning.tuning import DEFAULT_MAX_BATCH
from asynctrt.spec import FREE, TensorSpec, format_range


def check_replacement(old: LoadedModel, new: LoadedModel, name: object) -> None:
    if problem := next(_problems(old, new), None):
        raise ModelError(f"{name} cannot be swapped in: {problem}")


def has_other_state(old: LoadedModel, new: LoadedModel) -> bool:
    return bool(old.state and new.state and old.state.pages is not new.state.pages)


def merges_by_its_graph(model: LoadedModel) -> bool:
    """Whether its rows were freed, or are not all first. A successor need not match it in that."""
    return model.profiles.findings.is_freed or bool(
        model.batching and not model.signature.has_rows_first
    )


def rows_to_keep(profile: Profile) -> int:
    """A successor need not match a batch size that the pool raised by itself."""
    return min(profile.row_limits[1], DEFAULT_MAX_BATCH)


def _problems(old: LoadedModel, new: LoadedModel) -> Iterator[str]:
    """State may differ in all but its names. Whether it can just now is for the pool to say."""
    for kind, *both in (
        ("input", old.profiles.inputs, new.profiles.inputs),
        ("output", old.backend.outputs, new.backend.outputs),
    ):
        names, new_names = ([spec.name for spec in specs] for specs in both)
        if names != new_names:
            yield f"its {kind}s are {new_names}, not {names}"
    differ = has_other_state(old, new)
    was, now = (m.state.tensors if m.state and differ else m.tensors for m in (old, new))
    before, after = was.profiles, now.profiles
    yield from _differences("input", before.inputs, after.inputs)
    yield from _differences("output", was.output_specs, now.output_specs)
    if [spec.name for spec in before.valued] != [spec.name for spec in after.valued]:
        yield "other inputs of it are shape tensors"
    for profile in before:
        ends = [profile.low, profile.high]
        if before.findings.is_freed:
            # One row will do. So will the fewest that `shapes=` asked for, if it pads up to them.
            pads = new.batching and all(other.row_limits[0] > 1 for other in after)
            rows = profile.row_limits[0] if pads else 1
            ends = [was.signature.with_rows(shapes, rows) for shapes in ends]
        elif before.findings.tuning.rows and old.batching:
            ends[1] = was.signature.with_rows(profile.high, rows_to_keep(profile))
        if not any(all(map(other.fits, ends)) for other in after):
            yield (
                f"the pool takes inputs of {_ranges(profile)}, but it takes only "
                f"{'; or '.join(map(_ranges, after))}; build it for those, or open the pool with "
                "max_batch= and shapes= that suit both"
            )
    ties = [set(group) for group in before.tied_axes()]
    if old.batching:
        ties.append(set(before.row_axes()))
    named = all(spec.axis_names for spec in before.data)  # An engine does not tell its own.
    for group in after.tied_axes() if named else ():
        if not any(tie.issuperset(group) for tie in ties):
            names = sorted({after.data[index].name for index, _ in group})
            yield f"it needs axes of the inputs {names} to be equal, which the pool does not"
    if old.batching and not merges_by_its_graph(old):
        if not new.batching:
            yield f"the pool merges requests, but {new.batching.reason}"
        if not new.signature.has_rows_first:
            yield "its inputs have their rows on other axes"
    if (padded := old.buckets.bucketer) and padded.plan.asked:
        if new.buckets.bucketer is None:
            yield f"the pool pads requests, but {new.buckets.decision.reason}"
        elif padded.trims != new.buckets.bucketer.trims:
            yield "other axes of its outputs follow the padded length"
    for spec, other in zip(was.output_specs, now.output_specs, strict=True):
        shape = old.signature[spec.name].with_rows(spec.shape, FREE) if old.batching else spec.shape
        if any(a != b and FREE not in (a, b) for a, b in zip(shape, other.shape, strict=True)):
            yield f"output {spec.name!r} has shape {other.shape}, not {spec.shape}"


def _differences(kind: str, old: Sequence[TensorSpec], new: Sequence[TensorSpec]) -> Iterator[str]:
    for spec, other in zip(old, new, strict=True):
        if spec.dtype != other.dtype:
            yield f"{kind} {spec.name!r} has dtype {other.dtype}, not {spec.dtype}"
        if len(spec.shape) != len(other.shape):
            yield f"{kind} {spec.name!r} has shape {other.shape}, not {spec.shape}"


def _ranges(profile: Profile) -> str:
    return ", ".join(map(format_range, profile.low, profile.high))

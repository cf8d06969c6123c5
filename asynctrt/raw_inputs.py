"""Reading a model, with whatever makes its inputs from texts or photos."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from asynctrt.errors import InputError
from asynctrt.graph.hub import Files, as_folder
from asynctrt.graph.models import Model, read
from asynctrt.graph.source import Source
from asynctrt.options import Options
from asynctrt.policy import POLICY
from asynctrt.pool.collation import Collator
from asynctrt.pool.summary import Summary
from asynctrt.spec import matched
from asynctrt.steps import Photo

Read: TypeAlias = tuple[Source, Options, Callable[[Summary], Collator] | None]


def read_with_collator(model: Model, options: Options) -> Read:
    """Blocks. The options that it returns are for the graph."""
    folder = as_folder(model)
    photos = {n: own[0] for n, own in options.before.items() if own and isinstance(own[0], Photo)}
    if (folder or photos) and (options.state or options.refittable):
        raise InputError("a pool that takes texts or photos has no state= or refittable=")
    if folder:
        return _for_text(folder, options)
    if options.pooling:
        raise InputError("pooling= is for a text model's folder; for ONNX, use steps.mean_pool")
    source = read(model, options.exporting)
    return _for_photos(source, photos, options) if photos else (source, options, None)


def _for_text(files: Files, options: Options) -> Read:
    from asynctrt.text.collator import TextCollator
    from asynctrt.text.folder import read_folder
    from asynctrt.text.graph import graph_of, with_ranges
    from asynctrt.text.tokenizer import Tokenizer

    tokenizer = Tokenizer(model := read_folder(files, options.pooling))
    size = (source := graph_of(model, options.cache)).size
    own, inputs = with_ranges(options, source, model.limit, tokenizer.pad), source.tensors()[0]

    def collate(opened: Summary) -> Collator:
        bucketer = opened.main and opened.main.checker.buckets.bucketer
        lengths = bucketer.plan.axes[0].lengths if bucketer else ()
        spare = 0 if opened.devices == ("cpu",) else POLICY.spare_work // size
        return TextCollator(model, tokenizer, inputs, lengths, spare)

    return source, own, collate


def _for_photos(source: Source, photos: dict[str, Photo], options: Options) -> Read:
    from asynctrt.vision.photos import PhotoCollator

    def collate(opened: Summary) -> Collator:
        if len(names := list(opened.inputs)) != 1:
            raise InputError(f"photo is for a model with one input, not {names}; use a Projector")
        (step,) = matched("before=", photos, names, "inputs").values()
        return PhotoCollator(opened.inputs[names[0]], step, opened.gpus)

    before = {name: rest for name, own in options.before.items() if (rest := own[name in photos :])}
    return source, replace(options, before=before), collate

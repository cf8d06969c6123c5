"""Name what is in each photo, with ResNet-50 in fp16."""

import argparse
import json
import logging
import time
from collections import deque
from collections.abc import AsyncIterator
from pathlib import Path

import anyio
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from safetensors.numpy import load_file

import asynctrt
import resnet50
import terminal

LABELS_REPOSITORY = "microsoft/resnet-50"
SAMPLES = ("chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png")
DECODED_AT_ONCE = 32

Decoded = NDArray[np.uint8] | None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="*", type=Path, help="files or folders (a few samples)")
    parser.add_argument("--model", type=Path, help="an ONNX file that resnet50.py wrote")
    parser.add_argument("--device", default="auto", help="auto, cuda, cuda:1 or cpu")
    return parser.parse_args()


def find_photos(paths: list[Path]) -> list[Path]:
    if not paths:
        import skimage.data

        samples = (Path(skimage.data.__file__).with_name(name) for name in SAMPLES)
        return [path for path in samples if path.exists()]
    suffixes = Image.registered_extensions()
    photos = []
    for path in paths:
        if path.is_dir():
            photos += sorted(file for file in path.rglob("*") if file.suffix.lower() in suffixes)
        else:
            photos.append(path)
    return photos


def load_labels() -> dict[str, str]:
    try:
        config = Path(terminal.download(LABELS_REPOSITORY, "config.json"))
    except terminal.UserError:
        logging.warning("the names of the classes could not be downloaded")
        return {}
    return dict(json.loads(config.read_bytes())["id2label"])


def decode(path: Path) -> Decoded:
    try:
        with Image.open(path) as photo:
            return resnet50.preprocess(photo)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        logging.warning("skipped %s: %s", terminal.printable(path), terminal.printable(error))
        return None


async def decode_together(paths: list[Path]) -> list[Decoded]:
    """Decoding costs far more than the model, so it runs in threads."""
    images: list[Decoded] = [None] * len(paths)

    async def decode_one(index: int) -> None:
        images[index] = await anyio.to_thread.run_sync(decode, paths[index])

    async with anyio.create_task_group() as tasks:
        for index in range(len(paths)):
            tasks.start_soon(decode_one, index)
    return images


async def main() -> None:
    arguments = parse_arguments()
    photos = find_photos(arguments.photos)
    if not photos:
        raise terminal.UserError("no photo was found")
    labels = load_labels()
    model = arguments.model or resnet50.export(
        load_file(terminal.download(resnet50.REPOSITORY, "model.safetensors"))
    )
    sent: deque[Path] = deque()
    lines = []

    async def images() -> AsyncIterator[NDArray[np.uint8]]:
        for first in range(0, len(photos), DECODED_AT_ONCE):
            paths = photos[first : first + DECODED_AT_ONCE]
            for path, image in zip(paths, await decode_together(paths), strict=True):
                if image is not None:
                    sent.append(path)
                    yield image

    async with asynctrt.open_pool(model, device=arguments.device) as pool:
        start = time.perf_counter()
        with terminal.progress_bar() as bar:
            task = bar.add_task("Classifying", total=len(photos))
            async with pool.map(images()) as results:
                async for outputs in results:
                    logits = outputs["logits"][0]
                    best = int(logits.argmax())
                    chance = 1 / np.exp(logits - logits[best]).sum()
                    path = sent.popleft()
                    name = terminal.printable(path if arguments.photos else path.name)
                    lines.append(f"{name}: {chance:.0%} class {best} {labels.get(str(best), '')}")
                    bar.advance(task)
        if not lines:
            raise terminal.UserError("no photo could be read")
        terminal.print_rate(pool, len(lines), "photos", time.perf_counter() - start)
    print(*lines, sep="\n")


if __name__ == "__main__":
    terminal.run(main)

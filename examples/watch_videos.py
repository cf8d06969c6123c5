"""Run several videos through ResNet-50 at once, and draw what it saw in each on one picture."""

import argparse
import math
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio
import cv2
import numpy as np
from classify_images import load_labels, sample_photos
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont, ImageOps

import asynctrt
import resnet50
import terminal
from asynctrt import vision

TILE, CAPTION = (400, 300), 52
SAMPLE_SIZE, SAMPLE_FRAMES = (640, 360), 24


@dataclass
class Sighting:
    """The frame of a video that the model was surest of."""

    source: str
    frames: int = 0
    dropped: int = 0
    chance: float = 0
    best: int = 0
    picture: NDArray[Any] | None = None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="*", help="files or rtsp:// URLs (a few made from photos)")
    parser.add_argument("--output", type=Path, default=Path("videos.png"), help="the picture")
    parser.add_argument("--live", action="store_true", help="play in real time, dropping frames")
    parser.add_argument("--seconds", type=float, help="stop after this long")
    parser.add_argument("--model", type=Path, help="an ONNX file that resnet50.py wrote")
    parser.add_argument("--device", default="auto", help="auto, cuda, cuda:1 or cpu")
    arguments = parser.parse_args()
    if Image.registered_extensions().get(arguments.output.suffix.lower()) not in Image.SAVE:
        parser.error("--output needs a picture's suffix, such as .png")
    if not arguments.output.parent.is_dir():
        parser.error(f"--output: there is no folder {terminal.printable(arguments.output.parent)}")
    return arguments


def make_samples(folder: Path) -> list[Path]:
    """Each video zooms in on a photo."""
    paths = []
    for photo in sample_photos():
        paths.append(folder / f"{photo.stem}.avi")
        writer = cv2.VideoWriter(str(paths[-1]), cv2.VideoWriter.fourcc(*"MJPG"), 30, SAMPLE_SIZE)
        with Image.open(photo) as opened:
            for index in range(SAMPLE_FRAMES):
                view = ImageOps.fit(opened.convert("RGB"), SAMPLE_SIZE, bleed=index / 200)
                writer.write(np.asarray(view)[..., ::-1].copy())
        writer.release()
    return paths


async def watch(pool: asynctrt.Pool, sighting: Sighting, live: bool | None) -> None:
    projector = vision.Projector(pool)
    try:
        async with vision.open_video(sighting.source, device=pool.device, live=live) as video:
            async for frame in video:
                matrix = vision.crop_matrix(resnet50.box_in(frame.size), projector.size)
                logits = (await projector.infer(frame, matrix))["logits"][0]
                chance = float(1 / np.exp(logits - logits.max()).sum())
                sighting.frames, sighting.dropped = sighting.frames + 1, video.dropped
                if chance > sighting.chance:
                    sighting.picture = (await projector.project(frame, matrix).numpy())[0]
                    sighting.chance, sighting.best = chance, int(logits.argmax())
    except asynctrt.InputError as error:
        terminal.skip_file(error)


def draw(picture: NDArray[Any], caption: str) -> Image.Image:
    tile = Image.new("RGB", (TILE[0], TILE[1] + CAPTION))
    tile.paste(ImageOps.pad(Image.fromarray(picture), TILE))
    ImageDraw.Draw(tile).text((8, TILE[1]), caption, font=ImageFont.load_default(18))
    return tile


def save(tiles: list[Image.Image], path: Path) -> None:
    columns, (width, height) = math.ceil(math.sqrt(len(tiles))), tiles[0].size
    sheet = Image.new("RGB", (columns * width, math.ceil(len(tiles) / columns) * height))
    for index, tile in enumerate(tiles):
        sheet.paste(tile, (index % columns * width, index // columns * height))
    sheet.save(path)


async def main() -> None:
    arguments, labels = parse_arguments(), load_labels()
    model = arguments.model or resnet50.pretrained()
    with tempfile.TemporaryDirectory() as folder:
        sightings = [Sighting(str(own)) for own in arguments.videos or make_samples(Path(folder))]
        async with asynctrt.open_pool(model, device=arguments.device) as pool:
            # The first warp on a GPU compiles the kernel.
            await vision.Projector(pool).infer(vision.Frame.gray(np.zeros((1, 1), "B")), np.eye(3))
            start = time.perf_counter()
            with anyio.move_on_after(arguments.seconds):
                async with anyio.create_task_group() as tasks:
                    for sighting in sightings:
                        tasks.start_soon(watch, pool, sighting, arguments.live or None)
            frames = sum(sighting.frames for sighting in sightings)
            terminal.print_rate(pool, frames, "frames", time.perf_counter() - start)
    tiles = []
    for sighting in sightings:
        if sighting.picture is None:
            continue
        name = terminal.printable(Path(sighting.source.rpartition("@")[2]).name)  # No password.
        counts = f"{name}: {sighting.frames} frames, {sighting.dropped} dropped"
        found = f"{sighting.chance:.0%} class {sighting.best} {labels.get(str(sighting.best), '')}"
        print(f"{counts}, {found}")
        tiles.append(draw(sighting.picture, f"{found}\n{counts}"))
    if not tiles:
        raise terminal.UserError("no video could be read")
    save(tiles, arguments.output)
    print(f"Wrote {terminal.printable(arguments.output)}")


if __name__ == "__main__":
    terminal.run(main)

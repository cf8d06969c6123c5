"""Read the text in pictures with PP-OCRv6: one model finds the lines, and another reads them."""

import argparse
import time
from functools import partial
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any

import anyio
import cv2
import numpy as np
from numpy.typing import NDArray

import asynctrt
import terminal
from asynctrt import steps, vision

MODELS = ("PP-OCRv6_det_small.onnx", "PP-OCRv6_rec_small.onnx")
OUTPUT, LINE_HEIGHT, THRESHOLD, UNCLIP, LEAST_SCORE = "fetch_name_0", 48, 0.3, 1.6, 0.5
PIXELS: dict[str, Any] = {"channels": "bgr", "mean": 127.5, "scale": 1 / 127.5, "border": 127.5}


class NoTextError(Exception):
    """A request needs a row, so a blank page ends before the second model."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="+", type=Path, help="files or folders")
    parser.add_argument("--model", type=Path, help=f"a folder with {' and '.join(MODELS)}")
    parser.add_argument("--device", default="auto", help="auto, cuda, cuda:1 or cpu")
    parser.add_argument("--side", type=int, default=960, help="pages are fitted to this square")
    parser.add_argument("--widths", type=int, nargs="+", default=[512, 1024, 2048], help="of lines")
    parser.add_argument("--max-batch", type=int, default=8, help="pages or lines at a time")
    arguments = parser.parse_args()
    if any(size < 32 or size % 32 for size in (arguments.side, *arguments.widths)):
        parser.error("--side and --widths take positive multiples of 32")
    return arguments


def find_models(folder: Path | None) -> list[Path]:
    if folder is None and (package := find_spec("rapidocr")) and package.origin:
        folder = Path(package.origin).with_name("models")
    if folder is None or not all((folder / name).is_file() for name in MODELS):
        raise terminal.UserError(f"no {' and '.join(MODELS)}: pip install rapidocr, or use --model")
    return [folder / name for name in MODELS]


def find_lines(chances: NDArray[Any], widest: int) -> tuple[NDArray[Any], list[int]]:
    """In reading order: a matrix from each line's crop to the detector's input, and its width."""
    lines = []
    mask = (chances > THRESHOLD).astype(np.uint8)
    for outline in cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        (x, y), (length, height), degrees = cv2.minAreaRect(outline)
        if (turns := round(degrees / 90)) % 2:
            length, height = height, length
        if min(length, height) < 2:
            continue
        margin = UNCLIP * length * height / (length + height)  # It marks only a line's core.
        length, height = length + margin, height + margin
        width = min(round(LINE_HEIGHT * length / height), widest)
        box = (x - length / 2, y - height / 2, x + length / 2, y + height / 2)
        tilt = np.vstack([cv2.getRotationMatrix2D((x, y), 90 * turns - degrees, 1), (0, 0, 1)])
        matrix = tilt @ vision.crop_matrix(np.add(box, 0.5), (width, LINE_HEIGHT))
        lines.append((y, x, height, matrix, width))
    if not lines:
        raise NoTextError
    top, placed = -np.inf, []
    for y, x, height, matrix, width in sorted(lines, key=lambda line: line[0]):
        top = y if y > top + height / 2 else top  # Otherwise it lies beside the last.
        placed.append(((top, x), matrix, width))
    _, matrices, widths = zip(*sorted(placed, key=lambda line: line[0]), strict=True)
    return np.array(matrices), list(widths)


async def crop_lines(detector: asynctrt.Pool, reader: asynctrt.Pool, path: Path) -> Any:
    """The first stage. It gives one request, whose rows are cut from the page at its full size."""
    frame = await anyio.to_thread.run_sync(vision.Frame.encoded, path)
    page = vision.Projector(detector, antialias=True, **PIXELS)
    fit = vision.letterbox_matrix(frame.size, page.size)
    chances = (await page.infer(frame, fit))[OUTPUT][0, 0]
    widest = reader.inputs["x"].max_shape[3]
    matrices, widths = await anyio.to_thread.run_sync(find_lines, chances, widest)
    lines = vision.Projector(reader, antialias=True, **PIXELS)
    return lines.project(frame, fit @ matrices, width=widths)


def spell(outputs: dict[str, Any], characters: list[str]) -> list[str]:
    """A character repeats over the columns that it covers, and 0 is the gap between two."""
    rows = zip(outputs[OUTPUT][..., 0], outputs[f"{OUTPUT}.indices"][..., 0], strict=True)
    sure = [row for scores, row in rows if row.any() and scores[row > 0].mean() >= LEAST_SCORE]
    return ["".join(characters[index] for index, _ in groupby(row)) for row in sure]


async def main() -> None:
    arguments = parse_arguments()
    finding, reading = find_models(arguments.model)
    pages = terminal.files_in(arguments.pages, terminal.photo_suffixes(), "picture")
    rows, side, widths = arguments.max_batch, arguments.side, sorted(arguments.widths)
    # On H100 and H200, TensorRT-RTX gets these models wrong in fp32.
    open_pool = partial(asynctrt.open_pool, device=arguments.device, precision="fp16", streams=2)
    square = {"x": ((1, 3, side, side), (rows, 3, side, side))}
    strips = {"x": ((1, 3, LINE_HEIGHT, widths[0]), (rows, 3, LINE_HEIGHT, widths[-1]))}
    # Padding changes the recogniser's scores a little, but it was trained on padded lines.
    buckets = asynctrt.Buckets(widths, pad={"x": 0}, axis=3, trim={}, exact=False)
    async with (
        open_pool(finding, profiles=[square]) as detector,
        open_pool(reading, shapes=strips, buckets=buckets, after={OUTPUT: steps.top_k(1)}) as pool,
    ):
        characters = ["", *pool.metadata["character"].splitlines(), " "]
        prepare = partial(crop_lines, detector, pool)
        results = pool.map(pages, prepare=prepare, with_items=True, return_exceptions=True)
        count, start = 0, time.perf_counter()
        with terminal.progress_bar() as bar:
            task = bar.add_task("Reading", total=len(pages))
            async with results as answers:
                async for path, outputs in answers:
                    bar.advance(task)
                    if isinstance(outputs, Exception) and not isinstance(outputs, NoTextError):
                        terminal.skip_file(outputs)
                        continue
                    lines = [] if isinstance(outputs, NoTextError) else spell(outputs, characters)
                    print(*map(terminal.printable, [f"{path}:", *lines]), sep="\n  ", flush=True)
                    count += 1
        if not count:
            raise terminal.UserError("no page could be read")
        terminal.print_rate(pool, count, "pages", time.perf_counter() - start)


if __name__ == "__main__":
    terminal.run(main)

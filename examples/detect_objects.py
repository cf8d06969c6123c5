"""Draw boxes around the things in each photo. The engine goes from pixels to boxes by itself.

By default it exports DETR, which needs torch, onnxscript, transformers and timm.
"""

import argparse
import ast
import time
from pathlib import Path
from typing import Any

import numpy as np
from classify_images import sample_photos
from PIL import Image, ImageDraw, ImageOps

import asynctrt
import terminal
from asynctrt import steps

REPOSITORY, SIDE = "facebook/detr-resnet-50", 640
MEAN, SPREAD = np.array([0.485, 0.456, 0.406]) * 255, np.array([0.229, 0.224, 0.225]) * 255


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="*", type=Path, help="files or folders (a few samples)")
    parser.add_argument("--model", type=Path, help="an ONNX export of YOLOv8 or YOLO11")
    parser.add_argument("--score", type=float, default=0.5, help="the least score for a box")
    parser.add_argument(
        "--into", type=Path, default=Path("boxes"), help="a folder for the drawings"
    )
    parser.add_argument("--device", default="auto", help="auto, cuda, cuda:1 or cpu")
    return parser.parse_args()


def detr() -> tuple[Any, dict[int, str]]:
    """A module that lays its boxes and scores out as YOLOv8 does, and the classes' names."""
    try:
        import torch
        from transformers import DetrForObjectDetection

        model = DetrForObjectDetection.from_pretrained(REPOSITORY)
    except ImportError as error:
        raise terminal.UserError(f"{error}; install it, or pass --model") from None

    class Detector(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, images: Any) -> Any:
            found = self.model(pixel_values=images)
            scores = found.logits.softmax(-1)[..., :-1]  # The last class is for no object.
            return torch.cat([found.pred_boxes * SIDE, scores], -1).transpose(1, 2)

    return Detector(), model.config.id2label


def read(path: Path) -> Image.Image:
    try:
        with Image.open(path) as photo:
            return ImageOps.exif_transpose(photo).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise asynctrt.InputError(f"{path}: {error}") from None


async def main() -> None:
    arguments = parse_arguments()
    photos = terminal.files_in(
        arguments.photos or sample_photos(), terminal.photo_suffixes(), "photo"
    )
    model, names = (arguments.model, {}) if arguments.model else detr()
    scaling = (
        steps.pixels(scale=1 / 255)
        if arguments.model
        else steps.pixels(list(MEAN), list(1 / SPREAD))
    )
    async with asynctrt.open_pool(
        model,
        example=np.zeros((1, 3, SIDE, SIDE), np.float32),
        device=arguments.device,
        max_batch=4,
        before={"images": scaling},
        after={"output*": steps.detections(arguments.score)},
    ) as pool:
        names = names or ast.literal_eval(pool.metadata.get("names", "{}"))
        height, width = (SIDE if n < 0 else n for n in pool.inputs["images"].shape[1:3])

        def prepare(path: Path) -> Any:
            return np.asarray(read(path).resize((width, height)))[None]

        arguments.into.mkdir(parents=True, exist_ok=True)
        count, start = 0, time.perf_counter()
        async with pool.map(
            photos, prepare=prepare, with_items=True, return_exceptions=True
        ) as answers:
            async for path, outputs in answers:
                if isinstance(outputs, Exception):
                    terminal.skip_file(outputs)
                    continue
                (boxes,), (kept,) = outputs.values()
                pen, labels = ImageDraw.Draw(photo := read(path)), []
                for *corners, score, kind in boxes[:kept]:
                    labels.append(
                        terminal.printable(f"{names.get(int(kind), int(kind))} {score:.0%}")
                    )
                    box = (np.array(corners) * (photo.size * 2) / ((width, height) * 2)).tolist()
                    pen.rectangle(box, outline="red", width=3)
                    pen.text(
                        (box[0] + 5, box[1] + 4),
                        labels[-1],
                        "white",
                        stroke_width=1,
                        stroke_fill="black",
                    )
                count += 1
                photo.save(drawing := arguments.into / f"{count}-{path.stem}.jpg")
                print(terminal.printable(f"{drawing}: {', '.join(labels) or 'nothing'}"))
        if not count:
            raise terminal.UserError("no photo could be read")
        terminal.print_rate(pool, count, "photos", time.perf_counter() - start)


if __name__ == "__main__":
    terminal.run(main)

"""Name what is in each photo: ResNet-50's five likeliest classes, in fp16."""

import argparse
import json
import logging
import time
from pathlib import Path

import onnx

import asynctrt
import resnet50
import terminal
from asynctrt import steps

LABELS_REPOSITORY = "microsoft/resnet-50"
SAMPLES = ("chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png")
SOFTMAX = """
    <ir_version: 8, opset_import: ["" : 17]>
    softmax (float[n, classes] logits) => (float[n, classes] chances) { chances = Softmax(logits) }
"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="*", type=Path, help="files or folders (a few samples)")
    parser.add_argument("--model", type=Path, help="an ONNX file that resnet50.py wrote")
    parser.add_argument("--device", default="auto", help="auto, cuda, cuda:1 or cpu")
    return parser.parse_args()


def sample_photos() -> list[Path]:
    import skimage.data

    samples = (Path(skimage.data.__file__).with_name(name) for name in SAMPLES)
    return [path for path in samples if path.exists()]


def load_labels() -> dict[str, str]:
    try:
        config = Path(terminal.download(LABELS_REPOSITORY, "config.json"))
    except terminal.UserError:
        logging.warning("the names of the classes could not be downloaded")
        return {}
    return dict(json.loads(config.read_bytes())["id2label"])


async def main() -> None:
    arguments = parse_arguments()
    paths = arguments.photos or sample_photos()
    photos = terminal.files_in(paths, terminal.photo_suffixes(), "photo")
    labels = {int(number): names.partition(",")[0] for number, names in load_labels().items()}
    model = arguments.model or resnet50.pretrained()
    before = {"image": steps.photo(fit="crop", share=resnet50.CROP_FRACTION)}
    after = {"logits": (onnx.parser.parse_model(SOFTMAX), steps.top_k(5))}

    async with asynctrt.open_pool(
        model, device=arguments.device, before=before, after=after
    ) as pool:
        results = pool.map(photos, with_items=True, return_exceptions=True)
        count, start = 0, time.perf_counter()
        with terminal.progress_bar() as bar:
            task = bar.add_task("Classifying", total=len(photos))
            async with results as answers:
                async for path, outputs in answers:
                    bar.advance(task)
                    if isinstance(outputs, Exception):
                        terminal.skip_file(outputs)
                        continue
                    best = zip(outputs["logits"][0], outputs["logits.indices"][0], strict=True)
                    found = (f"{chance:.0%} class {n} {labels.get(n, '')}" for chance, n in best)
                    name = terminal.printable(path if arguments.photos else path.name)
                    print(f"{name}: {', '.join(map(terminal.printable, found))}", flush=True)
                    count += 1
        if not count:
            raise terminal.UserError("no photo could be read")
        terminal.print_rate(pool, count, "photos", time.perf_counter() - start)


if __name__ == "__main__":
    terminal.run(main)

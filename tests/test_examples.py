"""The examples, run as a user would. They download their models, or skip if they cannot."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw, ImageFont, ImageOps
from skimage import data

from examples import gpt2, terminal
from examples.gpu_requirements import requirements
from tests.benchmarks.exporting import SILERO, SILERO_MODEL, opened_wheel
from tests.sequences.models import Decoding, session

EXAMPLES = Path(__file__).parents[1] / "examples"
NOTES = "Bake the bread for forty minutes.\n\nThe café's [/bold] cat\nsleeps \x1b[2J all day.\n"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
RESNET_VARIABLE = "ASYNCTRT_TEST_RESNET50"  # A file that resnet50.py wrote, for want of a network.
# It has more lines than a batch has rows, and needs the wider bucket. The note fits the narrower.
INVOICE = {
    (30, 24): "Invoice 2048",
    (450, 20): "March",
    (30, 100): "Three coffees and a [/bold] teapot",
    (30, 175): "Total due 37",
    (30, 250): "Thank you",
}
NOTE = {(180, 90): "Hello world", (180, 180): "Room 1100"}
# TensorRT-RTX takes seconds to compile each shape.
SMALL_ENGINES = ["--side", "320", "--widths", "320", "640", "--max-batch", "4"]
SPOKEN = [
    "Good morning.",
    "The train to the coast leaves at nine, from the second platform.",
    "Please hold. Your call is important to us.",
    "Is anybody there?",
]


def run(script, *arguments):
    command = [sys.executable, "-X", "utf8", EXAMPLES / script, "--device", "cpu", *arguments]
    result = subprocess.run(command, capture_output=True, encoding="utf-8")
    if "error: cannot download" in result.stderr:
        pytest.skip("the model cannot be downloaded")
    assert "Traceback" not in result.stderr
    return result


@pytest.mark.timeout(900)
def test_search_finds_the_paragraph_and_prints_it_as_text(tmp_path):
    (tmp_path / "notes.txt").write_text(NOTES, "utf-8")
    (tmp_path / "picture.txt").write_bytes(b"\x89PNG\0\0")
    result = run("search_text.py", "a lazy kitten", "--text", tmp_path)
    assert result.returncode == 0
    best = result.stdout.split("\n\n")[2]
    assert best.endswith("notes.txt:3\n      The café's [/bold] cat sleeps ?[2J all day.")
    assert "Device: cpu" in result.stdout
    assert "picture.txt is not a text file" in result.stderr


@pytest.mark.parametrize("name", ["missing.txt", "."])
def test_search_explains_that_there_is_no_text(tmp_path, name):
    result = run("search_text.py", "--text", tmp_path / name)
    assert result.returncode == 1
    assert result.stderr.startswith("error: ")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_paragraphs_however_they_were_saved(tmp_path, monkeypatch, encoding, newline):
    monkeypatch.syspath_prepend(EXAMPLES)
    from paragraphs import read_paragraphs

    (tmp_path / "notes").write_text("Café\nnoir\n \t\n\nThé", encoding, newline=newline)
    found = [(paragraph.line, paragraph.text) for paragraph in read_paragraphs(tmp_path / "notes")]
    assert found == [(1, "Café noir"), (5, "Thé")]


def save_on_its_side(image, path):
    """As a camera does: the EXIF says how to turn it upright."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.rotate(90, expand=True).save(path, exif=exif, quality=95)


def cut_short(source, path):
    path.write_bytes(source.read_bytes()[: source.stat().st_size // 2])


def skipped(result):
    return re.findall(r"^skipped: cannot use '.*[/\\](.*?)': ", result.stderr, re.MULTILINE)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("device", DEVICES)
def test_photos_are_named_and_bad_files_are_skipped(tmp_path, device):
    cat, coffee = Image.fromarray(data.chelsea()), Image.fromarray(data.coffee())
    cat.save(tmp_path / "a.png")
    (tmp_path / "b.jpg").write_text("not a photo")
    coffee.convert("RGBA").save(tmp_path / "c [bold].png")
    coffee.convert("L").save(tmp_path / "grey.png")
    Image.fromarray(np.uint16(coffee.convert("L")) * 257).save(tmp_path / "deep.png")
    save_on_its_side(cat, tmp_path / "turned.jpg")
    cut_short(tmp_path / "turned.jpg", tmp_path / "cut.jpg")
    with Image.open(tmp_path / "turned.jpg") as turned:
        ImageOps.exif_transpose(turned).save(tmp_path / "upright.png")
    model = ["--model", os.environ[RESNET_VARIABLE]] if RESNET_VARIABLE in os.environ else []

    result = run("classify_images.py", tmp_path, "--device", device, *model)
    *lines, where, _ = result.stdout.splitlines()
    found = {
        Path(path).name: np.int64(re.findall(r"(\d+)% class (\d+)", classes)).T.tolist()
        for path, _, classes in (line.rpartition(": ") for line in lines)
    }
    assert (result.returncode, skipped(result)) == (0, ["b.jpg", "cut.jpg"])
    assert where.startswith(f"Device: {device}")
    assert [(name, classes[0]) for name, (_, classes) in found.items()] == [
        ("a.png", 285),
        ("c [bold].png", 967),
        ("deep.png", 967),
        ("grey.png", 967),
        ("turned.jpg", 285),
        ("upright.png", 285),
    ]
    for chances, classes in found.values():
        assert (len(set(classes)), chances) == (5, sorted(chances, reverse=True))
    for one, same in ("deep.png", "grey.png"), ("turned.jpg", "upright.png"):
        np.testing.assert_allclose(found[one][0], found[same][0], atol=3)  # In percent.


def page(lines):
    image = Image.new("RGB", (640, 320), "white")
    for place, line in lines.items():
        ImageDraw.Draw(image).text(place, line, fill="black", font=ImageFont.load_default(36))
    return image


@pytest.mark.timeout(500)
@pytest.mark.parametrize("device", DEVICES)
def test_pages_are_read_and_bad_files_are_skipped(tmp_path, device):
    pytest.importorskip("rapidocr")
    (tmp_path / "bad.png").write_text("not a page")
    page({}).save(tmp_path / "blank.png")
    page(INVOICE).save(tmp_path / "invoice.png")
    page(NOTE).rotate(8, Image.Resampling.BICUBIC, fillcolor="white").save(tmp_path / "tilted.png")
    save_on_its_side(page(NOTE), tmp_path / "turned.jpg")
    cut_short(tmp_path / "turned.jpg", tmp_path / "cut.jpg")

    result = run("read_text.py", tmp_path, "--device", device, *SMALL_ENGINES)
    assert (result.returncode, skipped(result)) == (0, ["bad.png", "cut.jpg"])
    *lines, where, _ = result.stdout.splitlines()
    expected = {"blank.png": {}, "invoice.png": INVOICE, "tilted.png": NOTE, "turned.jpg": NOTE}
    assert lines == [
        line
        for name, text in expected.items()
        for line in (f"{tmp_path / name}:", *(f"  {own}" for own in text.values()))
    ]
    assert where.startswith(f"Device: {device}")


def test_a_folder_gives_its_visible_files_of_one_kind(tmp_path):
    for name in ("b.PNG", "._b.png", "c.txt", ".trash/d.png", "a.png/e.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    found = terminal.files_in([tmp_path, tmp_path / "c.txt"], [".png"], "photo")
    assert found == [tmp_path / name for name in ("a.png/e.png", "b.PNG", "c.txt")]
    with pytest.raises(terminal.UserError, match="no video was found"):
        terminal.files_in([tmp_path], [".avi"], "video")
    with pytest.raises(terminal.UserError, match=r"there is no .*missing"):
        terminal.files_in([tmp_path / "missing"], [".png"], "photo")


def test_reading_explains_that_there_are_no_models(tmp_path):
    result = run("read_text.py", tmp_path, "--model", tmp_path)
    assert (result.returncode, "pip install rapidocr" in result.stderr) == (1, True)


@pytest.mark.timeout(900)
@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a named pipe")
@pytest.mark.parametrize("script", ["classify_images.py", "read_text.py"])
def test_a_result_is_written_while_a_later_file_is_awaited(tmp_path, script):
    options = SMALL_ENGINES if script == "read_text.py" and pytest.importorskip("rapidocr") else []
    page(NOTE).save(first := tmp_path / "first.png")
    os.mkfifo(slow := tmp_path / "slow.png")  # Opening it waits for a writer.
    firsts = [first] * (1 if options else 64)  # Photos are read 32 at a time.
    command = [sys.executable, EXAMPLES / script, *firsts, slow, "--device", "cpu", *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | {"PYTHONUNBUFFERED": ""}, **pipes) as process:
        try:
            line = process.stdout.readline()
            if not line and b"error: cannot download" in process.stderr.read():
                pytest.skip("the model cannot be downloaded")
            assert line.startswith(f"{first}:".encode())
            slow.write_bytes(b"")
            assert b"slow.png" in process.communicate()[1]
        finally:
            process.kill()


@pytest.mark.timeout(900)
def test_texts_continue_with_onnx_runtimes_tokens():
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    prompts = ["Hello", "Le café", "One, two, three, four, five, six, seven, eight, nine, ten,", ""]
    lines = run("continue_text.py", "--tokens", "8", *prompts).stdout.splitlines()[-4:]
    tokenizer = Tokenizer.from_file(hf_hub_download(gpt2.REPOSITORY, "tokenizer.json"))
    runtime = session(gpt2.export(load_file(hf_hub_download(gpt2.REPOSITORY, "model.safetensors"))))
    for prompt, line in zip(prompts, lines, strict=True):
        tokens = Decoding(runtime).greedily(tokenizer.encode(prompt).ids or [gpt2.END_OF_TEXT], 8)
        assert line == f"{prompt} | {' '.join(tokenizer.decode(tokens).split())}"
    assert "| eleven," in lines[2]


@pytest.fixture(scope="module")
def heard(tmp_path_factory):
    """The silero-vad package, unpacked; and what the example finds in some speech, by file."""
    from scipy.io import wavfile

    speak = shutil.which("espeak-ng") or pytest.skip("making speech needs espeak-ng")
    folder = tmp_path_factory.mktemp("speech")
    with opened_wheel(SILERO) as wheel:
        wheel.extractall(folder / "package")
    for number, sentence in enumerate(SPOKEN):
        subprocess.run([speak, "-w", folder / "said", sentence], check=True)
        rate, said = wavfile.read(folder / "said")
        said = np.concatenate([np.zeros(rate // 2 * number, np.int16), said, 0 * said[:rate], said])
        stored = [said, np.stack([said, said], 1) / np.float32(32768), np.int32(said) << 16]
        wavfile.write(folder / f"{number}.wav", rate, stored[number % 3])
    wavfile.write(folder / "silence.wav", 8000, np.full(4000, 128, np.uint8))
    (folder / "damaged.wav").write_bytes(b"RIFF")
    result = run("find_speech.py", folder, "--json", "--model", folder / "package" / SILERO_MODEL)
    assert "skipped" in result.stderr
    assert "damaged.wav" in result.stderr
    lines = map(json.loads, result.stdout.splitlines())
    return folder / "package", {Path(line["path"]): line for line in lines}


@pytest.mark.timeout(900)
def test_speech_is_found_as_by_a_plain_loop_over_onnx_runtime(heard, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from find_speech import read

    package, found = heard
    runtime = session(package / SILERO_MODEL)
    assert len(found) == len(SPOKEN) + 1
    for path, line in found.items():
        samples = read(path)
        state, window, expected = np.zeros((2, 1, 128), "f"), np.zeros(576, "f"), []
        for chunk in np.pad(samples, (0, -len(samples) % 512)).reshape(-1, 512):
            window = np.concatenate([window[-64:], chunk])
            feed = {"input": window[None], "state": state, "sr": np.array(16000)}
            chance, state = runtime.run(None, feed)
            expected.append(chance.item())
        np.testing.assert_allclose(line["probabilities"], expected, atol=1e-4)
        assert len(line["speech"]) >= 2 if path.stem.isdigit() else line["speech"] == []


@pytest.mark.timeout(900)
def test_speech_is_found_where_silero_vad_finds_it(heard, monkeypatch):
    torch, (package, found) = pytest.importorskip("torch"), heard
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.syspath_prepend(package)
    import silero_vad
    from find_speech import read

    model = silero_vad.load_silero_vad(onnx=True)
    for path, line in found.items():
        samples = torch.from_numpy(read(path))
        expected = model.audio_forward(samples, 16000)[0]
        np.testing.assert_allclose(line["probabilities"], expected, atol=1e-4)
        spans = silero_vad.get_speech_timestamps(samples, model)
        assert line["speech"] == [[span["start"], span["end"]] for span in spans]


@pytest.mark.timeout(900)
def test_torch_prepares_and_ranks():
    pytest.importorskip("torch")
    lines = run("torch_pipeline.py").stdout.splitlines()
    assert {"chelsea on cpu: class 285", "coffee on cpu: class 967"} <= {
        " ".join(line.split()[:5]) for line in lines
    }


@pytest.mark.parametrize(
    ("capability", "cuda", "last"),
    [
        ((9, 0), (13, 0), [".[tensorrt]"]),
        ((8, 9), (13, 1), [".[rtx]"]),
        ((8, 9), (12, 9), ["tensorrt-rtx-cu12"]),
        ((8, 9), (12, 4), ["tensorrt-cu12"]),
        ((6, 1), (12, 4), []),
    ],
)
def test_the_tensorrt_that_suits_a_gpu(capability, cuda, last):
    assert requirements(capability, cuda)[-1:] == last


@pytest.mark.timeout(900)
def test_whisper_writes_down_each_file_in_shared_batches(tmp_path):
    if not (speak := shutil.which("espeak-ng") or shutil.which("espeak")):
        pytest.skip("espeak is not installed")
    for number in range(6):
        subprocess.run(
            [speak, "-s", "130", "-w", tmp_path / f"{number}.wav", SPOKEN[2]], check=True
        )
    (tmp_path / "damaged.wav").write_bytes(b"RIFF")
    result = run("transcribe.py", tmp_path)
    assert "damaged.wav" in result.stderr
    assert result.stdout.count("Please") == 6
    steps, batches = map(int, re.findall(r"Steps: (\d+) in (\d+)", result.stdout)[0])
    assert batches < steps


@pytest.mark.timeout(900)
def test_boxes_are_drawn_around_what_is_in_a_photo(tmp_path):
    for name in ("torch", "transformers", "timm", "onnxscript"):
        pytest.importorskip(name)
    Image.fromarray(data.chelsea()).save(tmp_path / "pet.png")
    (tmp_path / "empty.jpg").touch()
    result = run("detect_objects.py", tmp_path, "--into", tmp_path / "boxes")
    assert re.search(r"1-pet\.jpg: cat \d+%", result.stdout)
    assert "empty.jpg" in result.stderr
    drawn = np.int16(Image.open(tmp_path / "boxes" / "1-pet.jpg"))
    assert (drawn[..., 0] - drawn[..., 1] > 150).sum() > 1000

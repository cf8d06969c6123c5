"""The examples, run as a user would. They download their models, or skip if they cannot."""

import subprocess
import sys
from pathlib import Path

import pytest

from examples.gpu_requirements import requirements

EXAMPLES = Path(__file__).parents[1] / "examples"
NOTES = "Bake the bread for forty minutes.\n\nThe café's [/bold] cat\nsleeps \x1b[2J all day.\n"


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


@pytest.mark.timeout(900)
def test_photos_are_named_and_a_bad_file_is_skipped(tmp_path):
    from PIL import Image
    from skimage import data

    Image.fromarray(data.chelsea()).save(tmp_path / "a.png")
    (tmp_path / "b.jpg").write_text("not a photo")
    Image.fromarray(data.coffee()).convert("RGBA").save(tmp_path / "c.png")
    result = run("classify_images.py", tmp_path)
    cat, coffee = result.stdout.splitlines()[-2:]
    assert ("a.png" in cat, "class 285" in cat) == (True, True)
    assert ("c.png" in coffee, "class 967" in coffee) == (True, True)
    assert "b.jpg" in result.stderr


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

import cv2
import numpy as np
import pytest
from PIL import Image
from skimage import data

from tests.test_examples import run, skipped


@pytest.mark.timeout(900)
@pytest.mark.parametrize("options", [[], ["--live"]], ids=["every frame", "live"])
def test_videos_are_named_and_drawn_and_a_bad_file_is_skipped(tmp_path, options):
    pytest.importorskip("av")
    paths = [tmp_path / name for name in ("cat.avi", "bad.avi", "cup.avi")]
    paths[1].write_text("not a video")
    for path, photo in (paths[0], data.chelsea()), (paths[2], data.coffee()):
        writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 30, (450, 300))
        for _ in range(3):
            writer.write(cv2.resize(photo[..., ::-1], (450, 300)))
        writer.release()
    result = run("watch_videos.py", *paths, "--output", tmp_path / "seen.png", *options)
    cat, cup = (line.split() for line in result.stdout.splitlines()[-3:-1])
    assert [(words[0], words[7]) for words in (cat, cup)] == [
        ("cat.avi:", "285"),
        ("cup.avi:", "967"),
    ]
    assert [int(words[1]) + int(words[3]) for words in (cat, cup)] == [3, 3]
    assert skipped(result) == ["bad.avi"]
    with Image.open(tmp_path / "seen.png") as sheet:
        tiles = np.hsplit(np.asarray(sheet)[:300], 2)
    for tile, photo in zip(tiles, (data.chelsea(), data.coffee()), strict=True):
        middle = cv2.resize(photo, (450, 300))[8:292, 83:367]
        np.testing.assert_allclose(tile[:, 50:350].mean((0, 1)), middle.mean((0, 1)), atol=4)

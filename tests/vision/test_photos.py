"""`steps.photo` gives what a projector does, from paths and bytes."""

import io

import numpy as np
import pytest
from anyio.to_thread import run_sync
from PIL import Image

import asynctrt
from asynctrt import InputError, ModelError, steps, vision
from asynctrt.cuda.device import get_device
from asynctrt.vision import jpeg, kernel
from tests import models
from tests.step_models import embedding
from tests.vision.conftest import ON_A_GPU, ON_THE_CPU, ONE_LOOP

pytestmark = pytest.mark.anyio

SEEN = models.model("(float[n, 3, 16, 24] x) => (float[n, 3, 16, 24] y)", "y = Neg(x)")


def picture(number, kind="JPEG"):
    pixels = np.random.default_rng(number).integers(0, 256, (5, 7, 3), np.uint8)
    Image.fromarray(pixels).resize((90 + number, 80 - number)).save(file := io.BytesIO(), kind)
    return file.getvalue()


@pytest.fixture
def paths(tmp_path):
    for number in range(40):
        (tmp_path / f"{number}").write_bytes(picture(number, "PNG" if number % 9 == 4 else "JPEG"))
    return [tmp_path / f"{number}" for number in range(40)]


def cropped(size, wanted):
    half = np.array([min(size[0], size[1] * 1.5), min(size[1], size[0] / 1.5)]) / 2 * 0.875
    return vision.crop_matrix([*(np.divide(size, 2) - half), *(np.divide(size, 2) + half)], wanted)


@ONE_LOOP
@pytest.mark.parametrize(
    ("settings", "matrix", "border"),
    [
        ({}, vision.resize_matrix, "edge"),
        ({"fit": "crop", "share": 0.875}, cropped, "edge"),
        ({"fit": "letterbox"}, vision.letterbox_matrix, 114),
    ],
    ids=["stretch", "crop", "letterbox"],
)
async def test_each_fit_is_a_projectors(open_pool, paths, settings, matrix, border):
    frames = await run_sync(lambda: list(map(vision.Frame.encoded, paths)))
    async with open_pool(SEEN) as pool:
        projector = vision.Projector(pool, mean=9, scale=2, border=border, antialias=True)
        wanted = [(await projector.infer(own, matrix(own.size, (24, 16))))["y"] for own in frames]
    async with open_pool(SEEN, before={"x": steps.photo(9, 2, **settings)}) as pool:
        async with pool.map(paths) as results:
            np.testing.assert_allclose([own["y"] async for own in results], wanted, atol=1e-2)
        assert pool.statistics().batches < 20
        found = await pool.infer([str(paths[1]), bytearray(picture(2))], outputs=["y", "x.size"])
        np.testing.assert_allclose(found["y"], np.concatenate(wanted[1:3]), atol=1e-2)
        assert found["x.size"].tolist() == [[91, 79], [92, 78]]


@ONE_LOOP
@ON_A_GPU
async def test_the_first_photo_waits_for_no_compiler_or_decoder(open_pool):
    async with open_pool(SEEN, before={"x": steps.photo()}):
        assert get_device(0) in kernel.loaded.keys() & jpeg.decoders.keys()


async def test_one_bad_file_is_one_error(open_pool, paths):
    bad = {3: b"", 7: picture(7)[:-300], 13: picture(13, "PNG")[:-300], 21: b"words"}
    for number, data in bad.items():
        paths[number].write_bytes(data)
    paths[30].unlink()
    async with (
        open_pool(SEEN, before={"x": steps.photo()}) as pool,
        pool.map(paths, return_exceptions=True) as results,
    ):
        found = [own async for own in results]
        with pytest.raises(InputError, match="path or bytes"):
            await pool.infer(np.zeros((1, 3, 16, 24), "f"))
    errors = {n: own for n, own in enumerate(found) if isinstance(own, InputError)}
    assert list(errors) == [*bad, 30]
    assert all(repr(str(paths[number])) in str(own) for number, own in errors.items())


@ONE_LOOP
async def test_a_model_of_any_size_whose_rows_mix_sees_one_photo_at_a_time(open_pool, paths):
    model = models.model("(float[n, 3, h, w] x) => (float[1, 1, 1, 1] y)", "y = ReduceMean(x)")
    async with open_pool(model, before={"x": steps.photo(size=(8, 8))}) as pool:
        alone = [(await pool.infer(path))["y"] for path in paths[:6]]
        np.testing.assert_allclose((await pool.infer(paths[:6]))["y"], np.concatenate(alone), 1e-5)


@ONE_LOOP
@ON_THE_CPU
async def test_what_it_does_not_fit(open_pool, simulated):
    for model, name, message in ((models.D, "x", "does not fit"), (embedding(), "*", "one input")):
        with pytest.raises(InputError, match=message):
            async with open_pool(model, before={name: steps.photo()}):
                pass
    with pytest.raises(ModelError, match="no part of an engine"):
        await run_sync(lambda: asynctrt.build(SEEN, before={"x": steps.photo()}))

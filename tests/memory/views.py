"""The dtypes, and seeded chains of views that apply alike to arrays and tensors."""

import math

import ml_dtypes
import numpy as np

NAMES = [
    *("int8", "int16", "int32", "int64", "uint8", "bool", "float16", "float32", "float64"),
    *("bfloat16", "float8_e4m3fn", "float8_e5m2"),
]
DTYPES = [np.dtype(getattr(ml_dtypes, name, name)) for name in NAMES]


def sample(shape, dtype):
    """Random bits, so that every byte of an element matters."""
    dtype = np.dtype(dtype)
    limit = 2 if dtype.kind == "b" else 256
    bits = np.random.default_rng(0).integers(limit, size=math.prod(shape) * dtype.itemsize)
    return bits.astype(np.uint8).view(dtype).reshape(shape)


def assert_same(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert found.tobytes() == expected.tobytes()


def random_view(chance, shape, steps=(None, 1, 2, 3, -1, -2)):
    """A function that indexes or transposes anything of this shape."""
    if shape and chance.random() < 0.4:
        axes = chance.sample(range(len(shape)), len(shape))
        return lambda x: x.permute(axes) if hasattr(x, "permute") else x.transpose(axes)
    key = []
    for length in shape[: chance.randint(0, len(shape))]:
        if length and chance.random() < 0.15:
            key.append(chance.randrange(-length, length))
        else:
            ends = (chance.choice([None, None, chance.randint(-6, 6)]) for _ in "12")
            key.append(slice(*ends, chance.choice(steps)))
        if chance.random() < 0.1:
            key.append(None)
    return lambda x: x[(*key, ...)]

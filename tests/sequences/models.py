"""Small models with state, and plain ways to get their answers."""

import anyio
import numpy as np

from asynctrt import State
from asynctrt.graph.onnx_file import require
from examples import gpt2
from tests.models import model

LINK = State({"after": "h"})
CACHE = State({"present.*": "past_key_values.*"}, mask="attention_mask", positions="position_ids")


def counter(factor=2, width=4, state="float", inputs="", step="given = Identity(x)"):
    """The state turns by one place, and is taken from the step. So every step leaves its mark, in
    order, and whole numbers stay exact."""
    return model(
        f"(float[n, 4] x, {state}[n, {width}] h{inputs}) "
        f"=> (float[n, 4] y, {state}[n, {width}] after)",
        f"{step} wide = Tile(given, times) own = CastLike(wide, h) "
        "turned = Gather<axis = 1>(h, order) after = Sub(own, turned) "
        "first = Slice(after, zero, four, one) plain = CastLike(first, x) y = Mul(plain, factor)",
        times=np.int64([1, width // 4]),
        order=np.roll(np.arange(width), 1),
        zero=np.int64([0]),
        one=np.int64([1]),
        four=np.int64([4]),
        factor=np.float32(factor),
    )


COUNTER = counter()


def step(value):
    return np.float32([[value, 2 * value + 1, 3, -value]])


def state_after(values, h=None):
    h = np.zeros((1, 4), np.float32) if h is None else h
    for value in values:
        h = step(value) - np.roll(h, 1, 1)
    return h


def assert_after(outputs, values, factor=2):
    assert list(outputs) == ["y"]
    np.testing.assert_array_equal(outputs["y"], factor * state_after(values), strict=True)


def gpt2_weights(layers=2, width=128, vocabulary=50, positions=1024):
    random = np.random.default_rng(0)

    def normal(scale, *shape):
        return random.standard_normal(shape, np.float32) * np.float32(scale)

    weights = {
        "wte.weight": normal(0.2, vocabulary, width),
        "wpe.weight": normal(0.2, positions, width),
    }
    dense = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for name in ("ln_f", *(f"h.{n}.ln_{which}" for n in range(layers) for which in (1, 2))):
        weights |= {f"{name}.weight": 1 + normal(0.1, width), f"{name}.bias": normal(0.1, width)}
    for n in range(layers):
        for name, (a, b) in dense.items():
            weights[f"h.{n}.{name}.weight"] = normal((a * width) ** -0.5, a * width, b * width)
            weights[f"h.{n}.{name}.bias"] = normal(0.1, b * width)
    return weights


DECODER = gpt2.export(gpt2_weights(layers=1))


class Decoding:
    """One sequence on ONNX Runtime, with the cache carried by hand and nothing padded."""

    def __init__(self, session):
        self._session, self.length = session, 0
        self.cache = {
            t.name: np.zeros((1, t.shape[1], 0, 64), np.float16 if "16" in t.type else np.float32)
            for t in session.get_inputs()[3:]
        }

    def step(self, ids):
        at = np.arange(self.length, total := self.length + len(ids))[None]
        mask = np.ones((1, total), np.int64)
        feed = {"input_ids": np.int64([ids]), "attention_mask": mask, "position_ids": at}
        logits, *cache = self._session.run(None, feed | self.cache)
        self.cache, self.length = dict(zip(self.cache, cache, strict=True)), total
        return logits

    def greedily(self, prompt, count):
        tokens = [int(self.step(prompt)[0, -1].argmax())]
        while len(tokens) < count:
            tokens.append(int(self.step(tokens[-1:])[0, -1].argmax()))
        return tokens


def session(serialized):
    return require("onnxruntime", "comparing").InferenceSession(serialized)


async def together(function, *columns):
    """Its results for each set of arguments, or its errors, from tasks that run side by side."""
    results = {}

    async def run(index, arguments):
        try:
            results[index] = await function(*arguments)
        except Exception as error:
            results[index] = error

    async with anyio.create_task_group() as tasks:
        for index, arguments in enumerate(zip(*columns, strict=True)):
            tasks.start_soon(run, index, arguments)
    return [results[index] for index in sorted(results)]


class Sent:
    """A call in a task of its own. `start` returns once it has begun, so calls keep their order."""

    outcome = None

    @classmethod
    async def start(cls, tasks, function, *arguments, **options):
        self = cls()
        self.scope, self._ended = anyio.CancelScope(), anyio.Event()

        async def run(task_status):
            with self.scope:
                task_status.started()
                try:
                    self.outcome = await function(*arguments, **options)
                except Exception as error:
                    self.outcome = error
            self._ended.set()

        await tasks.start(run)
        return self

    async def result(self):
        await self._ended.wait()
        return self.outcome

"""A text model's folder takes strings."""

import threading

import anyio
import numpy as np
import pytest
from anyio.to_thread import run_sync

import asynctrt
from asynctrt import InputError, ModelError, OverloadedError, PoolClosedError
from tests.pool.checks import answers, until
from tests.text import folders
from tests.text.folders import LIMIT, means, states, text

pytest.importorskip("tokenizers")
pytestmark = pytest.mark.anyio

ON_THE_CPU = pytest.mark.parametrize("target", ["cpu"], indirect=True)
ONE_LOOP = pytest.mark.parametrize("anyio_backend", ["asyncio"])
TEXTS = list(map(text, range(60)))


def assert_near(found, wanted):
    np.testing.assert_allclose(found, wanted, atol=1e-2)  # A GPU has TF32.
    assert found.shape == np.shape(wanted)


@pytest.fixture
def folder(tmp_path):
    return folders.embedder(tmp_path / "model")


@pytest.fixture
def held(monkeypatch):
    """A text with "39 39" in it waits in the tokenizer until this is set."""
    from asynctrt.text.collator import TextCollator

    proceed, collate = threading.Event(), TextCollator.collate

    def slowly(self, items):
        if any("39 39" in item[:9] for item in items):
            proceed.wait(30)
        return collate(self, items)

    monkeypatch.setattr(TextCollator, "collate", slowly)
    monkeypatch.setattr(TextCollator, "is_quick", lambda *_: False)
    yield proceed
    proceed.set()


async def test_callers_lists_and_maps_get_their_own_rows_from_shared_batches(open_pool, folder):
    async with open_pool(folder, streams=1) as pool:
        assert (list(pool.inputs), list(pool.outputs)) == (["text"], ["embedding"])
        assert (pool.stages[0].runtime, pool.metadata["max_tokens"]) == ("tokenizers", LIMIT)
        assert "tokenizers" in str(pool)
        found = await answers(pool, TEXTS)
        assert_near(np.concatenate([own["embedding"] for own in found]), means(TEXTS))
        now = pool.statistics()
        assert (now.requests, now.answered, now.rows, now.queued) == (60, 60, 60, 0)
        assert now.batches < 30
        for given in (TEXTS * 9, {"text": np.array(TEXTS * 9)}, [t.encode() for t in TEXTS * 9]):
            assert_near((await pool.infer(given))["embedding"], means(TEXTS * 9))
        assert (await pool.infer([]))["embedding"].shape == (0, 4)
        async with pool.map(iter(TEXTS)) as results:
            assert_near(np.concatenate([own["embedding"] async for own in results]), means(TEXTS))
        found = await pool.infer(
            TEXTS[:3], outputs=["embedding", "tokens"], on_device=["embedding"]
        )
        assert (found["tokens"].tolist(), found["embedding"].device) == ([2, 3, 4], pool.device)
        assert_near(await run_sync(found["embedding"].numpy), means(TEXTS[:3]))


@ONE_LOOP
@pytest.mark.parametrize(
    ("pooling", "after", "wanted"),
    [
        ({"pooling_mode_cls_token": True}, [], lambda x: x[0]),
        ({"pooling_mode": "lasttoken"}, ["Normalize"], lambda x: x[-1] / np.linalg.norm(x[-1])),
        (None, ["Dense"], lambda x: np.tanh(folders.DENSE @ x.mean(0) + 1)),
    ],
    ids=["cls", "last", "dense"],
)
async def test_the_models_own_pooling_and_layers(open_pool, tmp_path, pooling, after, wanted):
    model = await run_sync(folders.embedder, tmp_path, pooling, after)
    async with open_pool(model, streams=1) as pool:
        assert_near((await pool.infer(TEXTS))["embedding"], [wanted(states(t)) for t in TEXTS])


@ONE_LOOP
@ON_THE_CPU
@pytest.mark.parametrize("is_pooled", [True, False])
async def test_prompts(open_pool, tmp_path, is_pooled):
    pooling = {"pooling_mode": "mean", "include_prompt": is_pooled}
    prompts = {"prompts": {"query": "ask ", "plain": ""}, "default_prompt_name": "query"}
    async with open_pool(folders.embedder(tmp_path, pooling, **prompts)) as pool:
        wanted = states("ask 4 5")[0 if is_pooled else 2 :].mean(0)
        assert_near((await pool.infer("4 5"))["embedding"], [wanted])
        plain = await pool.infer({"text": "4 5", "prompt": "plain"})
        assert_near(plain["embedding"], means(["4 5"]))
        with pytest.raises(InputError, match=r"\['query', 'plain'\]"):
            await pool.infer({"text": "4", "prompt": "ask "})


@ONE_LOOP
async def test_a_reranker_takes_a_query_and_texts(open_pool, tmp_path):
    async with open_pool(folders.reranker(tmp_path), streams=1) as pool:
        given = {"query": "1 2", "text": TEXTS[:9]}
        logits = np.array([folders.logit("1 2", own) for own in TEXTS[:9]])
        found = await pool.infer(given)
        assert list(found) == list(pool.outputs) == ["score"]
        assert_near(found["score"], 1 / (1 + np.exp(-logits)))
        assert_near((await pool.infer(given, outputs=["logit"]))["logit"], logits)
        for bad in ("1", {"query": ["1", "2"], "text": TEXTS[:3]}):
            with pytest.raises(InputError, match="quer"):
                await pool.infer(bad)


@ONE_LOOP
@pytest.mark.parametrize("limit", [LIMIT, 200])
async def test_long_texts_are_cut_and_counted(open_pool, tmp_path, limit):
    given = [text(1, length) for length in (limit - 3, limit - 2, limit - 1, 3000, 40_000)]
    given.append(" " * 5000 + given[-1])
    async with open_pool(folders.embedder(tmp_path, limit=limit), streams=1) as pool:
        assert_near((await pool.infer(given))["embedding"], means(given, limit))
        assert pool.statistics().truncated == 4


@ON_THE_CPU
async def test_a_bad_text_fails_alone(open_pool, folder):
    async with open_pool(folder) as pool:
        for bad, message in ((7, "not int"), (["1", None], "NoneType"), (b"\xff", "not UTF-8")):
            with pytest.raises(InputError, match=message):
                await pool.infer(bad)
        async with pool.map(["1", "\ud800", "2"] * 40, return_exceptions=True) as results:
            found = [own async for own in results]
        assert {"lone surrogate" in str(own) for own in found[1::3]} == {True}
        assert_near(np.concatenate([own["embedding"] for own in found[2::3]]), means(["2"] * 40))
        assert (pool.statistics().invalid, pool.statistics().failed) == (2, 41)


@ON_THE_CPU
async def test_huge_texts_hold_up_no_others(open_pool, folder, held):
    async with open_pool(folder) as pool:
        huge = [pool.submit("39 " * 30_000) for _ in range(8)]
        assert_near((await pool.infer(TEXTS))["embedding"], means(TEXTS))
        assert (pool.statistics().in_flight, pool.statistics().queued) == (1, 7)
        held.set()
    assert_near((await huge[-1].result())["embedding"], means(["39 " * LIMIT]))


@ON_THE_CPU
async def test_timeouts_cancelling_priorities_and_the_queue(open_pool, folder, held, monkeypatch):
    monkeypatch.setattr("asynctrt.text.collator.TextCollator.threads", 1)
    async with open_pool(folder, max_queue=3, streams=1) as pool:
        first = pool.submit("39 39")
        await until(lambda: pool.statistics().in_flight)
        with pytest.raises(TimeoutError):
            await pool.infer("1", timeout=0.01)
        low, left, high = pool.submit(TEXTS * 40), pool.submit("2"), pool.submit("3", priority=1)
        with pytest.raises(OverloadedError):
            pool.submit("4")
        assert (left.cancel(), first.cancel(), left.cancel()) == (True, True, False)
        held.set()
        await high.result()
        assert "Request queued" in repr(low) or "in flight" in repr(low)
        await low.consumed()
    now = pool.statistics()
    assert (now.answered, now.cancelled, now.timed_out, now.overloaded) == (2, 2, 1, 1)


@ON_THE_CPU
async def test_leaving_by_an_error_fails_what_waits(open_pool, folder, held):
    with pytest.raises(KeyError):  # noqa: PT012
        async with open_pool(folder) as pool:
            request = pool.submit("39 39")
            await anyio.sleep(0.01)
            raise KeyError
    with pytest.raises(PoolClosedError):
        await request.result()
    with pytest.raises(PoolClosedError):
        await pool.infer("1")


@ONE_LOOP
async def test_a_swap_answers_each_request_wholly_by_one_model(open_pool, folder, tmp_path):
    other = folders.embedder(tmp_path / "other", factor=2)
    async with open_pool(folder, streams=1) as pool:
        early = pool.submit(TEXTS * 10)
        await pool.swap(other)
        assert_near((await early.result())["embedding"], means(TEXTS * 10))
        assert_near((await pool.infer(TEXTS))["embedding"] / 2, means(TEXTS))
        with pytest.raises(ModelError, match="inputs are"):
            await pool.swap(folders.reranker(tmp_path / "ranker"))
        assert pool.statistics().swaps == 1


def test_the_blocking_client(folder):
    with asynctrt.open_blocking(folder, device="cpu") as pool, pool.map(TEXTS) as results:
        assert_near(np.concatenate([own["embedding"] for own in results]), means(TEXTS))
        assert_near(pool.infer(TEXTS)["embedding"], means(TEXTS))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"modules.json": None}, "pass pooling="),
        ({"1_Pooling/config.json": {"pooling_mode": "max"}}, "pools by .'max'"),
        ({"modules.json": b"[{"}, "cannot read modules.json"),
        ({"modules.json": [{"type": "Transformer", "path": ".."}]}, "outside its folder"),
        ({"tokenizer.json": None}, "has no tokenizer.json"),
        ({"tokenizer.json": b"{}"}, "cannot read tokenizer.json"),
        ({"config.json": None}, "is no text model"),
        ({"onnx/model.onnx": None}, "neither onnx/model.onnx nor"),
    ],
    ids=range(8),
)
def test_a_folder_that_will_not_do_is_refused_by_name(folder, files, message):
    for name, content in files.items():
        (folder / name).unlink() if content is None else folders.write(folder, files)
    with pytest.raises(ModelError, match=message):
        asynctrt.open_blocking(folder, device="cpu")


def test_files_with_a_byte_order_mark_and_a_pooling_of_the_users(folder):
    (folder / "modules.json").unlink()
    for path in folder.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    with asynctrt.open_blocking(folder, device="cpu", pooling="last") as pool:
        assert_near(pool.infer("5")["embedding"], states("5")[-1:])


@ON_THE_CPU
async def test_a_map_of_mixed_items_keeps_its_order_and_its_counts(open_pool, folder):
    async def source():
        for number, item in enumerate(items):
            yield item
            await anyio.sleep(0.002 if number % 50 == 7 else 0) if number % 3 else None
        raise KeyError

    items = [[t, t] if n % 11 == 5 else t for n, t in enumerate(TEXTS * 3)]
    async with open_pool(folder) as pool:
        found = []
        with pytest.raises(KeyError):  # noqa: PT012
            async with pool.map(source(), with_items=True) as results:
                async for item, outputs in results:
                    found.append(item)
                    assert_near(outputs["embedding"], means(np.ravel(item)))
        assert (found, pool.statistics().answered) == (items, len(items))
        async with pool.map(items * 9, ordered=False, outputs=["tokens"]) as results:
            counts = {number: own["tokens"][0] async for number, own in results}
        assert counts == {n: len(text.split()) + 2 for n, text in enumerate(TEXTS * 27)}
        async with pool.map(TEXTS * 999) as results:
            await anext(results)
        now = pool.statistics()
        assert (now.requests, now.queued, now.in_flight) == (now.answered + now.cancelled, 0, 0)

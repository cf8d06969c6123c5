"""Texts and photos over the network, and BYTES tensors."""

import httpx
import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests import models
from tests.server.servers import PROTOCOLS, Server
from tests.text import folders
from tests.text.folders import means, text
from tests.vision.test_photos import SEEN, picture

TEXTS = list(map(text, range(150)))
ROUNDING = {"cpu": 1e-5, "gpu": 1e-2}  # A GPU has TF32, as in the pool's own tests of text.
PATIENCE = 60  # As tritonclient's. The GPU is shared with other tests.


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def where(request):
    return request.param


@pytest.fixture(scope="module")
def server(tmp_path_factory, where):
    root = tmp_path_factory.mktemp("raw")
    (root / "echo.onnx").write_bytes(
        models.model("(string[n] x) => (string[n] y)", "y = Identity(x)")
    )
    found = folders.embedder(root / "small-v1.5"), folders.reranker(root / "ranker")
    with Server(root, *found, root / "echo.onnx", target=where) as own:
        yield own


@pytest.fixture
def post(server):
    with httpx.Client(
        base_url=f"http://{server.url('http')}", trust_env=False, timeout=PATIENCE
    ) as client:
        yield client.post


@pytest.fixture
def openai(server):
    library = pytest.importorskip("openai")
    own = library.DefaultHttpxClient(trust_env=False)
    with library.OpenAI(
        base_url=f"http://{server.url('http')}/v1", api_key="-", http_client=own
    ) as client:
        yield client


def sent(client, protocol, model, name, elements):
    tensor = PROTOCOLS[protocol].InferInput(name, [len(elements)], "BYTES")
    tensor.set_data_from_numpy(np.array(elements, object))
    return client.infer(model, [tensor])


@pytest.mark.parametrize("settings", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_openais_client_gets_embeddings(openai, settings, where):
    found = openai.embeddings.create(model="org/small-v1.5", input=TEXTS, **settings)
    assert [row.index for row in found.data] == list(range(len(TEXTS)))
    np.testing.assert_allclose(
        [row.embedding for row in found.data], means(TEXTS), atol=ROUNDING[where]
    )
    assert found.usage.prompt_tokens == sum(len(own.split()) + 2 for own in TEXTS)
    (row,) = openai.embeddings.create(
        model="small-v1.5", input="1 2", dimensions=2, **settings
    ).data
    (whole,) = means(["1 2"])
    scale = np.linalg.norm(whole) / np.linalg.norm(whole[:2])
    np.testing.assert_allclose(row.embedding, whole[:2] * scale, atol=ROUNDING[where])


@pytest.mark.parametrize(
    ("given", "status", "message"),
    [
        ({"dimensions": 5}, 400, "the model has 4"),
        ({"input": [[1, 2]]}, 400, "Expected `str`"),
        ({"input": []}, 400, "length >= 1"),
        ({"model": "other"}, 404, "other"),
        ({"model": "ranker"}, 400, "query|embedding"),
    ],
    ids=range(5),
)
def test_its_errors_are_openais(openai, given, status, message):
    with pytest.raises(pytest.importorskip("openai").APIStatusError, match=message) as error:
        openai.embeddings.create(**{"model": "small-v1.5", "input": "1"} | given)
    assert (error.value.status_code, error.value.type) == (status, "invalid_request_error")


def test_rerank(post):
    given = {"query": "1 2", "texts": TEXTS[:9]}
    logits = np.array([folders.logit("1 2", own) for own in TEXTS[:9]])
    order = np.argsort(-logits).tolist()
    found = post("/rerank", json=given).json()
    assert [own["index"] for own in found] == order
    assert found[0] == {"index": order[0], "score": pytest.approx(1 / (1 + np.exp(-logits.max())))}
    found = post("/rerank", json=given | {"raw_scores": True, "return_text": True}).json()
    assert (found[0]["score"], found[0]["text"]) == (pytest.approx(logits.max()), TEXTS[order[0]])
    assert post("/rerank", json={"query": "1"}).status_code == 400


def test_tritons_clients_send_and_get_text(client, protocol, where):
    found = sent(client, protocol, "small-v1.5", "text", TEXTS).as_numpy("embedding")
    np.testing.assert_allclose(found, means(TEXTS), atol=ROUNDING[where])
    said = ["", "é\0🙂".encode(), b"NaN"]
    assert sent(client, protocol, "echo", "x", said).as_numpy("y").tolist() == [b"", *said[1:]]
    with pytest.raises(InferenceServerException, match="UTF-8"):
        sent(client, protocol, "echo", "x", [b"\xff"])
    assert "STRING" in str(client.get_model_config("echo"))


def test_text_in_json_and_badly_framed(post):
    tensor = {"name": "x", "datatype": "BYTES", "shape": [2]}
    reply = post("/v2/models/echo/infer", json={"inputs": [tensor | {"data": ['a"[', "NaN"]}]})
    assert reply.json()["outputs"][0]["data"] == ['a"[', "NaN"]
    for data in (["a"], [1, 2], [["a", "b"]]):
        reply = post("/v2/models/echo/infer", json={"inputs": [tensor | {"data": data}]})
        assert reply.status_code == 400
    head = b'{"inputs": [{"name": "x", "datatype": "BYTES", "shape": [2], "parameters": '
    head += b'{"binary_data_size": 6}}]}'
    length = {"Inference-Header-Content-Length": str(len(head))}
    reply = post("/v2/models/echo/infer", content=head + b"\x09\0\0\0ab", headers=length)
    assert (reply.status_code, "after its length" in reply.text) == (400, True)


def test_a_photo_is_bytes_and_never_a_path(tmp_path, protocol, where):
    (tmp_path / "seen.onnx").write_bytes(SEEN)
    (tmp_path / "a.jpg").write_bytes(picture(0))
    flags = tmp_path / "seen.onnx", "--before", "x=photo(scale=1/255)"
    with Server(tmp_path, *flags, target=where) as server:
        client = server.client(protocol)
        found = sent(client, protocol, "seen", "x", [picture(0), picture(1, "PNG")]).as_numpy("y")
        assert (found.shape, -0.6 < found.mean() < -0.4) == ((2, 3, 16, 24), True)
        with pytest.raises(InferenceServerException, match="cannot use the picture"):
            sent(client, protocol, "seen", "x", [str(tmp_path / "a.jpg")])
        url, raw = (
            f"http://{server.url('http')}/v2/models/seen/infer",
            "Inference-Header-Content-Length",
        )
        reply = httpx.post(
            url, content=picture(0), headers={raw: "0"}, trust_env=False, timeout=PATIENCE
        )
        assert reply.content[int(reply.headers[raw]) :] == found[0].tobytes()

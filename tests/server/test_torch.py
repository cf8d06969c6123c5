import numpy as np
import pytest

from tests.server.scripts import tensors
from tests.server.servers import Server, inputs_for


@pytest.mark.timeout(300)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_torchscript_and_exported_programs_load(tmp_path, root, target):
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")

    class Pair(torch.nn.Module):
        def forward(self, a, b):
            return a - b, a * 2

    example, rows = (torch.ones(2, 4), torch.ones(2, 4)), {0: torch.export.Dim("rows")}
    program = torch.export.export(Pair(), example, dynamic_shapes=(rows, rows))
    namings = {"model.pt": ("IN__1", "IN__0"), "model.pt2": ("b", "a")}
    for name, inputs in namings.items():
        (folder := root / name / "1").mkdir(parents=True)
        if name == "model.pt":
            torch.jit.trace(Pair(), example).save(str(folder / name))
        else:
            torch.export.save(program, folder / name)
        config = tensors("input", *(f"{own} FP32 4" for own in inputs))
        config += tensors("output", "OUT__1 FP32 4", "OUT__0 FP32 4")
        (folder.parent / "config.pbtxt").write_text(
            f'backend: "pytorch" max_batch_size: 8 {config}'
        )
    a, b = np.random.default_rng(0).integers(0, 9, (2, 3, 4)).astype(np.float32)
    with Server(tmp_path, "--model-repository", root, target=target) as server:
        for name, inputs in namings.items():
            client = server.client()
            result = client.infer(
                name, inputs_for(client, **dict(zip(inputs, (b, a), strict=True)))
            )
            np.testing.assert_array_equal(result.as_numpy("OUT__0"), a - b)
            np.testing.assert_array_equal(result.as_numpy("OUT__1"), 2 * a)

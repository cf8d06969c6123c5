"""The model files that the snippets of docs/cameras.md open."""

from tests import models

MODELS = {
    "camera.onnx": models.model(
        "(float[n, 3, 64, 64] x) => (float[n, 3, 64, 64] y)", "y = Identity(x)"
    ),
    "driving.onnx": models.model(
        "(float[n, 12, 8, 16] wide, float[n, 12, 8, 16] narrow, float[n, 1] speed)"
        " => (float[n, 12, 8, 16] both, float[n, 1] plan)",
        "both = Add(wide, narrow) plan = Neg(speed)",
    ),
}

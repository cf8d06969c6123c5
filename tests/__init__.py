import os

# Some tests import ONNX Runtime themselves, and by default it reports to its maker.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

"""ONNX Runtime's `InferenceSession`, served by a pool."""

from asynctrt.session.binding import IOBinding
from asynctrt.session.session import InferenceSession

__all__ = ["IOBinding", "InferenceSession"]

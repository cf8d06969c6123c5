"""Comparing an engine's answers with ONNX Runtime's on the user's own graph."""

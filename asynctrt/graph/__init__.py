"""An ONNX graph: reading its source once, analysis of it, and the passes that rewrite it."""

"""ONNX in, ONNX out. These modules need onnx-ir, so they are imported only where they are used."""

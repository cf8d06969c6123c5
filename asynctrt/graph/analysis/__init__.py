"""What an ONNX graph shows about rows, lengths and padding, at every size and for any values."""

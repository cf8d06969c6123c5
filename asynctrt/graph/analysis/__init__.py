"""What an ONNX graph shows about rows, lengths and padding, found by running it on symbols."""

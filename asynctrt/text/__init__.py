"""Text models: reading a model's folder, and tokenizing for it. It has no public names."""

"""Checkpoints of any format, opened as one kind of thing: a config and tensors with Hugging Face names."""

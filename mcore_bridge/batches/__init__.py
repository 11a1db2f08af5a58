"""Hugging Face's batches as Megatron takes them, and the log-probabilities of their tokens."""

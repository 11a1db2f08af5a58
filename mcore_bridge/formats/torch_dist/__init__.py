"""Megatron's torch_dist format, which is torch's distributed checkpoint and a common state."""

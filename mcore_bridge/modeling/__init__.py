"""The real Megatron model, and the parts that megatron-core lacks for it."""

"""LoRA adapters: read from either format, merged into a store, or written in either format."""

# The names of an adapter's two formats.
PEFT, MEGATRON_ADAPTER = ADAPTER_FORMATS = "peft", "torch_dist adapter"

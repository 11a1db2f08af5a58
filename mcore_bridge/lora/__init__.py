"""LoRA adapters: read from either format, merged into a store, or written in either format."""

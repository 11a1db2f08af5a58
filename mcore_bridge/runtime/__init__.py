"""All that imports megatron-core: process groups, the real model, and its weights."""

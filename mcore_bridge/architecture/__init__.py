"""What a model computes, the blocks that its rules are made of, and what Megatron calls its settings. No torch."""

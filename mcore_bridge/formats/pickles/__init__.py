"""Pickles and `torch.save` archives, read and written without importing what they name."""

"""One file for each `quant_method` that can be read: which tensors hold a matrix, and how its library rounds."""

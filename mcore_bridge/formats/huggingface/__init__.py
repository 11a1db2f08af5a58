"""A Hugging Face model folder: safetensors shards, their index, and the files around them."""

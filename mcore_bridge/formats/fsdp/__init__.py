"""What torch's FSDP saves: a distributed checkpoint, or a file of distributed tensors for each rank."""

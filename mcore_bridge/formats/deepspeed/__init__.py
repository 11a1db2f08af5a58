"""DeepSpeed checkpoints: model files, and master weights in flat partitions, one file a rank."""

"""An iteration of a training run: the weights, the optimizer and the random state, at any parallel sizes.

megatron-core's own optimizer checkpoints are not used. Those in buckets load only at the sizes that they were saved
at, and up to version 0.19 the resharding one shifts the state wherever a bucket is padded.
"""

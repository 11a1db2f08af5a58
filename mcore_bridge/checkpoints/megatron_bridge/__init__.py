"""The run_config.yaml of Megatron-Bridge, which describes a model by the classes that build it."""

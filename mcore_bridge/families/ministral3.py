from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import Family, with_window
from mcore_bridge.architecture.rope import rope_table
from mcore_bridge.architecture.scores import GrowingQueries

_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384}
_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}


class Ministral3(Family):
    model_type = "ministral3"
    model_class = "Ministral3ForCausalLM"
    defaults = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262144, "rms_norm_eps": 1e-5}
    stock = False

    def read(self, config: Config) -> Architecture:
        config = config.overridden(rope_parameters=config.get("rope_parameters", _ROPE))
        arch, table = super().read(config), rope_table(config)
        if growth := table.number("llama_4_scaling_beta", 0):
            period = table.count("original_max_position_embeddings")
            arch = arch.with_blocks(GrowingQueries(tuple(range(arch.layers)), growth, period, first=0))
        return with_window(arch, config, range(arch.layers))

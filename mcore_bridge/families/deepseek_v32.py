from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import Family, listed_sparse_layers
from mcore_bridge.architecture.latent import with_latent_attention
from mcore_bridge.architecture.routing import with_sigmoid_experts
from mcore_bridge.architecture.sparse_attention import with_indexer
from mcore_bridge.families.deepseek_v3 import DeepseekV3


class DeepseekV32(DeepseekV3):
    model_type = "deepseek_v32"
    model_class = "DeepseekV32ForCausalLM"
    defaults = {
        **DeepseekV3.defaults,
        "max_position_embeddings": 163840,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 2048,
        "num_nextn_predict_layers": 0,
    }
    stock = False

    def read(self, config: Config) -> Architecture:
        config.insist("mlp_bias", False)
        arch = with_latent_attention(Family.read(self, config), config)
        return self.read_indexer(with_sigmoid_experts(arch, config, listed_sparse_layers(arch, config)), config)

    def read_indexer(self, arch: Architecture, config: Config) -> Architecture:
        config.require("indexer_rope_interleave", False)
        return with_indexer(arch, config, interleaved=False)

from dataclasses import replace

from mcore_bridge.architecture import mtp
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.sparse_attention import borrowing_layers, with_indexer
from mcore_bridge.families.deepseek_v32 import DeepseekV32


class GlmMoeDsa(DeepseekV32):
    model_type = "glm_moe_dsa"
    model_class = "GlmMoeDsaForCausalLM"
    defaults = {
        **DeepseekV32.defaults,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "n_group": 1,
        "topk_group": 1,
        "index_n_heads": 32,
    }
    mtp = replace(mtp.AFTER_THE_DECODER, embedding_copy=None, head_copy=None)

    def read_indexer(self, arch: Architecture, config: Config) -> Architecture:
        config.require("indexer_rope_interleave", True)
        key, borrowing = borrowing_layers(arch, config)
        if 0 in borrowing:
            config.refuse(key, "The first layer must have an indexer of its own.")
        return with_indexer(arch, config, interleaved=True, borrowing=borrowing)

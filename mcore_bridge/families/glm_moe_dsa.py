from dataclasses import replace

from mcore_bridge.architecture import mtp
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import layers_of_kind
from mcore_bridge.architecture.sparse_attention import with_indexer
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
        key = "indexer_types" if config.get("indexer_types") else "index_topk_pattern"
        if isinstance(pattern := config.get(key), str):
            config = config.overridden(**{key: [{"F": "full", "S": "shared"}.get(letter) for letter in pattern]})
        borrowing = layers_of_kind(arch, config, key, ("shared", "full"))
        if borrowing is None:
            period, offset = (
                config.count("index_topk_freq", 1, minimum=0) or 1,
                config.count("index_skip_topk_offset", 2, minimum=0),
            )
            borrowing = [layer for layer in range(offset, arch.layers) if (layer - offset + 1) % period]
        if 0 in borrowing:
            config.refuse(key, "The first layer must have an indexer of its own.")
        return with_indexer(arch, config, interleaved=True, borrowing=borrowing)

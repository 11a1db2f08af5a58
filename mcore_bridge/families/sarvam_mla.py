from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.families.deepseek_v3 import DeepseekV3


class SarvamMla(DeepseekV3):
    model_type = "sarvam_mla"
    model_class = "SarvamMLAForCausalLM"
    defaults = {
        **DeepseekV3.defaults,
        "q_lora_rank": None,
        "first_k_dense_replace": 1,
        "n_routed_experts": 128,
        "n_group": 1,
        "topk_group": 1,
        "num_nextn_predict_layers": 0,
    }
    synonyms = {"num_shared_experts": "n_shared_experts", "num_mtp_layers": "num_nextn_predict_layers"}

    def read(self, config: Config) -> Architecture:
        table = config.section("rope_scaling")
        if "deepseek_yarn" in (table.get("type"), table.get("rope_type")):
            config = config.overridden(rope_scaling={**table.values, "rope_type": "yarn"})
        return super().read(config)

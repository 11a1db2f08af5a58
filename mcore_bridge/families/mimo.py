from mcore_bridge.architecture import mtp
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.families.qwen2 import Qwen2


class Mimo(Qwen2):
    model_type = "mimo"
    model_class = "MiMoForCausalLM"
    runs_as = "qwen2"
    mtp = mtp.MtpNames(
        "num_nextn_predict_layers",
        "model.mtp_layers.{n}.",
        "model.mtp_layers.{n}.token_layernorm",
        "model.mtp_layers.{n}.hidden_layernorm",
        "model.mtp_layers.{n}.input_proj",
        "model.mtp_layers.{n}.final_layernorm",
        hidden_first=True,
    )

    def read(self, config: Config) -> Architecture:
        config.require("use_mrope", False)
        return super().read(config)

from collections.abc import Iterator
from dataclasses import replace

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.gated_streams import MtpOnGatedStreams, with_gated_streams
from mcore_bridge.architecture.mtp import IN_A_MODULE
from mcore_bridge.architecture.ngrams import with_ngrams
from mcore_bridge.architecture.pooled_indexers import with_mean_indexer
from mcore_bridge.families.qwen3_5 import Qwen35, Qwen35MoeText
from mcore_bridge.families.qwen3_next import Qwen3Next
from mcore_bridge.mapping.rules import Rule


class Qwen4ExpText(Qwen35MoeText):
    model_type = "qwen4_exp_text"
    model_class = "Qwen4ExpForCausalLM"
    stock = False
    defaults = {**Qwen3Next.defaults, "partial_rotary_factor": 1.0, "intermediate_size": 512, "seed": 1234}
    defaults |= {"hc_count": 4, "hc_lowrank": 320, "ngram_size": 3, "heads_per_ngram": 8, "ple_conv_kernel_size": 4}
    defaults |= {"ngram_vocab_size_base": 20000000, "make_ngram_vocab_size_divisible_by": 128, "split_ngram_parts": 512}
    mtp = replace(MtpOnGatedStreams(**vars(IN_A_MODULE)), final_norm="mtp.hyper_connection_mixer")

    def read(self, config: Config) -> Architecture:
        config.insist("output_gate_type", "silu", "sigmoid")
        kinds = ["full_attention" if kind == "indexed_attention" else kind for kind in config.items("layer_types")]
        arch = super().read(config.overridden(layer_types=kinds))
        net = arch.delta_net and replace(arch.delta_net, sigmoid_gate=config.get("output_gate_type") == "sigmoid")
        moe = arch.moe and replace(arch.moe, normalize_top_k=config.flag("norm_topk_prob", True))
        arch = with_gated_streams(replace(arch, delta_net=net, moe=moe), config)
        return with_ngrams(with_mean_indexer(arch, config), config)

    def output(self, model: blocks.Scope) -> Iterator[Rule]:
        return blocks.output(model, norm=None)


class Qwen4Exp(Qwen35, Qwen4ExpText):
    model_type = "qwen4_exp"
    model_class = "Qwen4ExpForConditionalGeneration"
    decoders = (Qwen4ExpText,)

    def routed_experts(self, layer: blocks.Scope) -> Iterator[Rule]:
        return blocks.fused_experts(layer, "mlp.experts.gate_up_proj", "mlp.experts.down_proj")

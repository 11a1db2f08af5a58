"""Tiny models as the peers need them: with a tokenizer, and with the keys and shapes of the published configs."""

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support.models import SIZES, edit_json, save_tiny

SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
SIGMOID = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1, "rope_theta": 500.0}
# The peers read these, and transformers 5 does not save them.
KEYS = {
    "deepseek_v3": SIGMOID,
    "minimax_m2": {"use_qk_norm": True, "qk_norm_type": "per_layer", "use_routing_bias": True, "scoring_func": "sigmoid"},
    "qwen3_next": {"full_attention_interval": 2},
}
# The peers fail on their own import of any other.
SHAPES = {"qwen2_moe": {"mlp_only_layers": []}, "olmoe": {"num_key_value_heads": 8}, "glm4_moe": {"n_shared_experts": 1}}


def save_published(folder, variant, **changes):
    kind = variant.partition("-")[0]
    save_tiny(folder, variant, **SHAPES.get(kind, {}) | changes)
    edit_json(folder / "config.json", **KEYS.get(kind, {}))
    words = [*SPECIAL, *(f"w{number}" for number in range(len(SPECIAL), SIZES["vocab_size"]))]
    engine = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(words)}, "<unk>"))
    engine.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"}
    PreTrainedTokenizerFast(tokenizer_object=engine, **special).save_pretrained(folder)
    return folder

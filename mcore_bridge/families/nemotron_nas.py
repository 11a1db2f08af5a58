from collections.abc import Iterator
from dataclasses import replace

from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import Family, with_attention_bias
from mcore_bridge.architecture.layers import NoAttention, NoMlp

_UNSUPPORTED = ("sparsify", "window_length", "num_sink_tokens")
_FFN_MULTIPLE = 256


class NemotronNas(Family):
    """Llama-Nemotron, whose layers a search has thinned out."""

    model_type = "nemotron-nas"
    model_class = "DeciLMForCausalLM"
    own_code = True
    stock = False

    def read(self, config: Config) -> Architecture:
        listed = config.holding(
            {str(n): block for n, block in enumerate(config.items("block_configs"))}, f"{config.origin} (block_configs)"
        )
        if len(listed.values) != config.count("num_hidden_layers"):
            config.refuse("block_configs", "It must have an entry for each layer.")
        heads, hidden = config.count("num_attention_heads"), config.count("hidden_size")
        groups = {n: heads // part.count("n_heads_in_group") for n, part in _present(listed, "attention")}
        sizes = {
            n: -(-int(2 * part.number("ffn_mult") * hidden / 3) // _FFN_MULTIPLE) * _FFN_MULTIPLE
            for n, part in _present(listed, "ffn")
        }
        usual = {
            "num_key_value_heads": max(groups.values(), default=heads),
            "intermediate_size": max(sizes.values(), default=hidden),
        }
        arch = with_attention_bias(super().read(config.overridden(**usual)), config)
        arch = replace(arch, mlp_bias=config.flag("mlp_bias"))
        for name, own in (("kv_heads", groups), ("ffn_size", sizes)):
            for value in sorted(set(own.values())):
                arch = arch.with_unlike((n for n in own if own[n] == value), **{name: value})
        without_attention, without_mlp = (
            tuple(n for n in range(arch.layers) if n not in own) for own in (groups, sizes)
        )
        return arch.with_blocks(NoAttention(without_attention), NoMlp(without_mlp))


def _present(listed: Config, name: str) -> Iterator[tuple[int, Config]]:
    for layer in listed.values:
        part = listed.section(layer).section(name)
        part.insist("replace_with_linear", False)
        for key in _UNSUPPORTED:
            part.require(key)
        if not part.flag("no_op"):
            yield int(layer), part

from typing import Any

from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, SampleImage, Tower
from mcore_bridge.architecture.towers import Modules, biased, known, plain, stack, tensors_of, two_counts
from mcore_bridge.architecture.vision_family import VisionFamily
from mcore_bridge.families.gemma4_text import Gemma4Text

_VISION: dict[str, Any] = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "head_dim": 64}
_VISION |= {"num_attention_heads": 12, "num_key_value_heads": 12, "patch_size": 16, "pooling_kernel_size": 3}
_VISION |= {"position_embedding_size": 10240, "use_clipped_linears": False, "standardize": False, "rope_theta": 100.0}
_VISION |= {"hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6}
_AUDIO: dict[str, Any] = {"hidden_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 8, "hidden_act": "silu"}
_AUDIO |= {"subsampling_conv_channels": [128, 32], "conv_kernel_size": 5, "output_proj_dims": 1536}
_AUDIO |= {"attention_chunk_size": 12, "attention_context_left": 13, "attention_context_right": 0}
_AUDIO |= {"attention_logit_cap": 50.0, "residual_weight": 0.5, "use_clipped_linears": True, "rms_norm_eps": 1e-6}


class Gemma4(VisionFamily, Gemma4Text):
    model_type = "gemma4"
    model_class = "Gemma4ForConditionalGeneration"
    decoders = (Gemma4Text,)

    def read_tower(self, config: Config, text: Config, arch: Architecture) -> Tower:
        if config.get("vision_config") is None:
            config.refuse("vision_config", "Without a tower, the model is gemma4_text, with text_config as its config.")
        vision = known(config.section("vision_config"), **_VISION)
        modules, settings = _for_images(vision, arch.hidden_size), dict(vision.values)
        if config.get("audio_config") is not None:
            audio = known(config.section("audio_config"), **_AUDIO)
            modules = {**modules, **_for_sound(audio, arch.hidden_size)}
            settings |= {f"audio_{key}": value for key, value in audio.values.items()}
        pool, both_ways = vision.count("pooling_kernel_size"), text.get("use_bidirectional_attention") == "vision"
        pixels = 1, 6 * pool**2, 3 * vision.count("patch_size") ** 2
        return Tower(
            "model.",
            tensors_of(modules),
            config.count("image_token_id", 258880),
            (),
            SampleImage(pixels, 6, (2 * pool, 3 * pool), "image_position_ids"),
            config.values,
            settings | {"use_bidirectional_attention": both_ways},
            both_ways=arch.window.layers if both_ways and arch.window else (),
            marked_by="mm_token_type_ids",
            other_tokens=(config.count("video_token_id", 258884), config.count("audio_token_id", 258881)),
            stand_in=text.count("pad_token_id", 0, minimum=0),
            idle=("audio_tower", "embed_audio") if config.get("audio_config") is not None else (),
        )


def _linear(config: Config, rows: int, columns: int) -> Modules:
    """It may store bounds for its input and its output."""
    bounds = () if config.flag("use_clipped_linears") else None
    return {"linear": plain(rows, columns), "{input,output}_{min,max}": bounds}


def _for_images(vision: Config, width: int) -> Modules:
    hidden, size, head = map(vision.count, ("hidden_size", "intermediate_size", "head_dim"))
    queries, keys = head * vision.count("num_attention_heads"), head * vision.count("num_key_value_heads")
    layer = {
        "{input,post_attention,pre_feedforward,post_feedforward}_layernorm": plain(hidden),
        "self_attn.q_proj": _linear(vision, queries, hidden),
        "self_attn.{k,v}_proj": _linear(vision, keys, hidden),
        "self_attn.o_proj": _linear(vision, hidden, queries),
        "self_attn.{q,k}_norm": plain(head),
        "mlp": {"{gate,up}_proj": _linear(vision, size, hidden), "down_proj": _linear(vision, hidden, size)},
    }
    return {
        "vision_tower.patch_embedder.input_proj": plain(hidden, 3 * vision.count("patch_size") ** 2),
        "vision_tower.patch_embedder.position_embedding_table": (2, vision.count("position_embedding_size"), hidden),
        "vision_tower.encoder.layers": stack(vision.count("num_hidden_layers"), layer),
        "vision_tower.std_{bias,scale}": (hidden,) if vision.flag("standardize") else None,
        "embed_vision.embedding_projection": plain(width, hidden),
    }


def _for_sound(audio: Config, width: int) -> Modules:
    hidden, out = audio.count("hidden_size"), audio.count("output_proj_dims")
    first, second = two_counts(audio, "subsampling_conv_channels")
    layer: Modules = {
        "norm_{pre_attn,post_attn,out}": plain(hidden),
        "feed_forward{1,2}.{pre,post}_layer_norm": plain(hidden),
        "feed_forward{1,2}.ffw_layer_1": _linear(audio, 4 * hidden, hidden),
        "feed_forward{1,2}.ffw_layer_2": _linear(audio, hidden, 4 * hidden),
        "self_attn.{q_proj,k_proj,v_proj,post}": _linear(audio, hidden, hidden),
        "self_attn.relative_k_proj": plain(hidden, hidden),
        "self_attn.per_dim_scale": (hidden // audio.count("num_attention_heads"),),
        "lconv1d.{pre_layer,conv}_norm": plain(hidden),
        "lconv1d.linear_start": _linear(audio, 2 * hidden, hidden),
        "lconv1d.depthwise_conv1d": plain(hidden, 1, audio.count("conv_kernel_size")),
        "lconv1d.linear_end": _linear(audio, hidden, hidden),
    }
    return {
        "audio_tower.subsample_conv_projection.layer0": {"conv": plain(first, 1, 3, 3), "norm": plain(first)},
        "audio_tower.subsample_conv_projection.layer1": {"conv": plain(second, first, 3, 3), "norm": plain(second)},
        "audio_tower.subsample_conv_projection.input_proj_linear": plain(hidden, first // 4 * second),
        "audio_tower.layers": stack(audio.count("num_hidden_layers"), layer),
        "audio_tower.output_proj": biased(out, hidden),
        "embed_audio.embedding_projection": plain(width, out),
    }

"""Megatron's hybrid model and the Mamba mixer, on real ranks."""

import copy
from argparse import Namespace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from functorch.einops import rearrange
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.ssm import mamba_block
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

from mcore_bridge import cpu_support
from mcore_bridge.architecture.megatron_args import to_args
from mcore_bridge.live.shards import sharded_metadata
from mcore_bridge.modeling import mamba, specs
from mcore_bridge.modeling.hybrid import HybridModel
from mcore_bridge.modeling.norms import Norm
from tests.pretend_gpu import mamba_kernels
from tests.support import training
from tests.support.models import assert_close, assert_same_bits, load_model, read_tensors, tokens
from tests.workers.live import loaded

IS_NEWER = HybridModel.__name__ == "HybridModel"
HALVES = ("input_layernorm", "self_attention", "self_attn_bda"), ("pre_mlp_layernorm", "mlp", "mlp_bda")


def in_two_halves(gpt, pattern):
    """megatron-core's own hybrid model, with each of the decoder's layers as two."""
    config = copy.copy(gpt.config)
    config.num_layers, config.is_hybrid_model = len(pattern), True
    config.moe_layer_freq = [int(letter == "E") for letter in pattern]
    whole = specs.block_spec(gpt.architecture, gpt.config, None).layer_specs[0].submodules
    keys = {"sharded_state_dict_keys_map": whole.sharded_state_dict_keys_map}
    attention, mlp = (
        ModuleSpec(
            TransformerLayer, submodules=TransformerLayerSubmodules(**{n: getattr(whole, n) for n in names}, **keys)
        )
        for names in HALVES
    )
    layers = mamba_block.MambaStackSubmodules(attention_layer=attention, mlp_layer=mlp, moe_layer=mlp)
    layers.final_norm = Norm
    with mock.patch.object(mamba_block, "TENorm", Norm, create=True):  # Version 0.16 takes no other.
        model = HybridModel(
            config,
            ModuleSpec(mamba_block.MambaStack, submodules=layers),
            gpt.vocab_size,
            64,
            position_embedding_type="rope",
            **{"hybrid_layer_pattern" if IS_NEWER else "hybrid_override_pattern": pattern},
        )
    model.rotary_pos_emb = gpt.rotary_pos_emb  # Its own is never interleaved.
    twins = [(gpt.embedding, model.embedding), (gpt.output_layer, model.output_layer)]
    twins += [(gpt.decoder.final_layernorm, model.decoder.final_norm)]
    twins += [(gpt.decoder.layers[number // 2], half) for number, half in enumerate(model.decoder.layers)]
    for source, target in twins:
        assert not target.load_state_dict(source.state_dict(), strict=False).missing_keys
    return model.eval()


def saves_a_decoder_in_halves(source, reference, out, pattern, options):
    """As `torch_dist` and as `legacy` in `out`, once the hybrid model has shown that it computes the same."""
    _, (gpt,) = loaded(source, transformer_impl="local", moe_grouped_gemm=False, **options)
    ids, expected = torch.load(reference)
    args = to_args(gpt.architecture) | options | {"pipeline_model_parallel_size": 1}
    args |= {"num_layers": len(pattern), "hybrid_layer_pattern": pattern, "moe_layer_freq": 1}
    state = {"args": Namespace(**args), "checkpoint_version": 3.0}
    with cpu_support(), torch.no_grad():
        model = in_two_halves(gpt, pattern)
        logits = model(ids, torch.arange(ids.shape[1]).expand_as(ids), None)
        assert_close(tensor_parallel.gather_from_tensor_model_parallel_region(logits)[..., :203], expected)
        sharded, legacy = Path(out, "torch_dist"), Path(out, "legacy", f"mp_rank_{dist.get_rank():02d}")
        for folder in (sharded, legacy):
            folder.mkdir(parents=True, exist_ok=True)
        dist.barrier()
        dist_checkpointing.save(state | {"model": model.sharded_state_dict(metadata=sharded_metadata(True))}, sharded)
        torch.save(state | {"model": model.state_dict_for_save_checkpoint()}, legacy / "model_optim_rng.pt")


def has_one_checkpoint_in_both_classes(source, reference, out, options):
    """`GPTModel` stands in for the hybrid model under `options`, and each loads what the other saves."""
    ids, expected = torch.load(reference)
    for name, sizes in (("hybrid", {}), ("gpt", options)):
        parallel_state.destroy_model_parallel()
        bridge, models = loaded(source, **sizes)
        assert all(isinstance(model, GPTModel if sizes else HybridModel) for model in models)
        bridge.save_checkpoint(models, f"{out}/{name}")
    for name, sizes in (("hybrid", options), ("gpt", {})):
        parallel_state.destroy_model_parallel()
        bridge, models = loaded(source, **sizes)
        with cpu_support(), torch.no_grad():
            for parameter in (parameter for model in models for parameter in model.parameters()):
                parameter.fill_(torch.nan)
            wanted = {n: model.sharded_state_dict(metadata=sharded_metadata(True)) for n, model in enumerate(models)}
            state = dist_checkpointing.load(wanted, f"{out}/{name}/iter_0000001", strict="raise_all")
            for number, model in enumerate(models):
                model.load_state_dict(state[number])
            assert_close(training.forward(models, ids)[..., :203], expected)
        assert_same_bits(dict(bridge.export_weights(models, dtype="bf16")), Path(source))


def computes_through_the_kernels(source, reference, options):
    """Megatron's own forward pass of the mixer, as on a GPU with mamba-ssm, but in float32 to show any fault."""
    ids, expected = torch.load(reference)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mamba, "_takes_kernels", lambda config: True)
        patch.setattr(mamba.mamba_context_parallel, "HAVE_EINOPS", True)  # It comes with mamba-ssm.
        for name, value in (mamba_kernels.STAND_INS | {"HAVE_EINOPS": True, "rearrange": rearrange}).items():
            patch.setattr(mamba.mamba_mixer, name, value, raising=False)
        _, models = loaded(source, **options)
        assert {type(module) for module in models[0].modules() if isinstance(module, mamba.Mixer)} == {mamba.Mixer}
        with cpu_support():
            assert_close(training.forward(models, ids)[..., :203], expected)


def mtp_computes_what_the_paper_says(source, options):
    """As in `families.py`, with transformers' last attention and experts for the layer's two halves."""
    reference, tensors = load_model(source), {name: t.float() for name, t in read_tensors(Path(source)).items()}
    decoder, letters = reference.model, reference.config.hybrid_override_pattern

    def norm(values, name):
        return torch.rms_norm(
            values, values.shape[-1:], tensors[f"mtp.layers.{name}.weight"], decoder.norm_f.variance_epsilon
        )

    with torch.no_grad():
        hidden = decoder(tokens(), use_cache=False).last_hidden_state
        hidden = torch.cat([norm(decoder.embeddings(tokens().roll(-1, 1)), "0.enorm"), norm(hidden, "0.hnorm")], -1)
        hidden = hidden @ tensors["mtp.layers.0.eh_proj.weight"].T
        for half, letter in enumerate("*E"):
            layer, prefix = decoder.layers[letters.rindex(letter)], f"mtp.layers.{half}."
            state = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
            for kind in ("up_proj", "down_proj") if letter == "E" else ():
                each = (state[f"mixer.experts.{e}.{kind}.weight"] for e in range(reference.config.n_routed_experts))
                state[f"mixer.experts.{kind}"] = torch.stack(list(each))
            assert not layer.load_state_dict(state, strict=False).missing_keys
            hidden = layer(hidden, attention_mask=torch.full((16, 16), -torch.inf).triu(1)[None, None])
        expected = reference.lm_head(norm(hidden, "1.final_layernorm"))[:, :-1]

    _, (model,) = loaded(source, **options)
    assert isinstance(model, HybridModel) == IS_NEWER
    outputs = []
    model.output_layer.register_forward_hook(lambda _, __, output: outputs.append(output[0].clone()))
    with cpu_support(), torch.no_grad():
        training.forward([model], tokens(), labels=training.next_tokens(tokens()))
        predicted, _ = map(tensor_parallel.gather_from_tensor_model_parallel_region, outputs)
    assert_close(predicted.transpose(0, 1)[:, :-1, :203], expected)

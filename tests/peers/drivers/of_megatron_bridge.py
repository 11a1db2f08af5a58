"""NVIDIA's Megatron-Bridge, through the calls that its manual shows."""

import os
import sys
import types
from pathlib import Path

# Apex's kernel for weight gradients. With Transformer Engine present, building a model insists that it imports.
sys.modules["fused_weight_gradient_mlp_cuda"] = types.ModuleType("fused_weight_gradient_mlp_cuda")

import mamba_kernels
import torch
from megatron.bridge import AutoBridge
from megatron.bridge.peft.lora import LoRA
from megatron.bridge.training import checkpointing, config
from megatron.bridge.training.model_load_save import load_megatron_model, load_tokenizer, temporary_distributed_context
from megatron.bridge.training.state import GlobalState
from megatron.core import dist_checkpointing
from megatron.core.num_microbatches_calculator import init_num_microbatches_calculator
from megatron.core.ssm import mamba_mixer
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.moe import moe_layer
from megatron.core.utils import unwrap_model
from serving import OffTheGpu, serve, with_published_code, without_fla

WITHOUT_KERNELS = {"gdn_kernel_backend": "torch", "attention_backend": AttnBackend.unfused}
WITHOUT_KERNELS |= {"deterministic_mode": True, "moe_permute_fusion": False}


def import_ckpt(hf, out):
    AutoBridge.import_ckpt(hf, out)


def export_ckpt(hf, checkpoint, out):
    with OffTheGpu():
        AutoBridge.from_hf_pretrained(hf).export_ckpt(checkpoint, out, show_progress=False)


def export_with_its_config(hf, checkpoint, out):
    """As its conversion script does: the output's config comes from run_config.yaml."""
    with OffTheGpu():
        AutoBridge.from_auto_config(checkpoint, hf).export_ckpt(checkpoint, out, show_progress=False)


def load_as_pretrained(hf, checkpoint, out):
    """As its training does: the model comes from the Hugging Face config, and only the weights from the checkpoint."""
    bridge = AutoBridge.from_hf_pretrained(hf)
    with temporary_distributed_context(), OffTheGpu():
        models = _build(bridge)
        for parameter in models[0].parameters():
            parameter.data.fill_(torch.nan)
        state, model = GlobalState(), unwrap_model(models[0])
        state.cfg = config.ConfigContainer(
            model=getattr(model, "model_config", None) or getattr(models[0], "model_config", model.config),
            checkpoint=config.CheckpointConfig(pretrained_checkpoint=checkpoint),
            optimizer=config.OptimizerConfig(),
            logger=config.LoggerConfig(),
            **dict.fromkeys(("train", "scheduler", "dataset", "tokenizer")),
        )
        init_num_microbatches_calculator(rank=0, global_batch_size=1, micro_batch_size=1, data_parallel_size=1)
        checkpointing.load_checkpoint(state, models, None, None)
        bridge.save_hf_pretrained(models, out, show_progress=False, strict=False)


def logits(iteration, tokens, out, image=None):
    """Those of the model that run_config.yaml alone describes."""
    os.environ["NVTE_ALLOW_NONDETERMINISTIC_ALGO"] = "0"
    load_tokenizer(iteration).tokenize("w5")
    with temporary_distributed_context(), torch.no_grad():
        described = Path(iteration, "run_config.yaml").read_text()
        backend = {"attention_backend": AttnBackend.auto} if "Gemma3VL" in described else {}  # It insists.
        (model,) = load_megatron_model(iteration, use_cpu_init=True, mp_overrides=WITHOUT_KERNELS | backend)
        ids, inputs = torch.tensor(tokens), torch.load(image) if image else {}
        if "GLM45V" in described:
            inputs["mm_token_type_ids"] = (ids == model.config.image_token_id).int() * bool(image)
        positions = None if hasattr(model, "language_model") else torch.arange(ids.shape[1]).expand_as(ids)
        output = model.eval()(input_ids=ids, position_ids=positions, attention_mask=None, **inputs)
        torch.save(output[0] if isinstance(output, tuple) else output, out)


def save_adapter(hf, checkpoint, peft, merged, **settings):
    """Adds an adapter of random factors, and saves it as its training does, in peft's format and merged."""
    bridge, lora = AutoBridge.from_hf_pretrained(hf), LoRA(**settings)
    with temporary_distributed_context(), torch.no_grad():
        models = _build(bridge, lambda chunks: lora(chunks, training=True))
        for name, parameter in models[0].named_parameters():
            if ".adapter." in name:
                parameter.normal_(0, 0.1)
        lora.set_params_to_save(models)
        state = checkpointing._generate_model_state_dict(models, {})
        dist_checkpointing.save(checkpointing.apply_peft_adapter_filter_to_state_dict(state, lora), checkpoint)
        bridge.save_hf_adapter(models, path=peft, peft_config=lora, base_model_name_or_path=hf)
        # Its own merge would add a tower's factors without undoing Megatron's order of rows.
        for name, module in models[0].named_modules():
            if name.startswith(("vision_model.", "module.vision_model.")) and hasattr(module, "to_wrap"):
                a, b = module.adapter.linear_in.weight, module.adapter.linear_out.weight
                module.to_wrap.weight.copy_(module.to_wrap.weight + lora.alpha / lora.dim * b.float() @ a.float())
                b.zero_()
        bridge.save_hf_pretrained(models, merged, show_progress=False)


def export_adapter_ckpt(hf, iteration, out):
    AutoBridge.from_hf_pretrained(hf).export_adapter_ckpt(iteration, out, show_progress=False)


def _build(bridge, *hooks):
    """In whichever of its two ways it builds this family."""
    if bridge._model_bridge.USE_MODEL_CONFIG_FOR_CONVERSION:
        settings = bridge.get_model_config()
        settings.transformer.use_cpu_initialization = True
        settings.pre_wrap_hooks.extend(hooks)
        return bridge.get_model(settings, wrap_with_ddp=False)
    provider = bridge.to_megatron_provider()
    provider.finalize()
    for hook in hooks:
        provider.register_pre_wrap_hook(hook)
    return provider.provide_distributed_model(wrap_with_ddp=False, use_cpu_initialization=True)


without_fla()
vars(mamba_mixer).update(mamba_kernels.STAND_INS)
with_published_code()
# GLM-5 asks for DeepEP's kernels to move tokens between experts. No dispatcher has parameters.
moe_layer.MoEFlexTokenDispatcher = type("WithoutDeepEp", (moe_layer.MoEAlltoAllTokenDispatcher,), {})
if __name__ == "__main__":
    serve(
        import_ckpt, export_ckpt, export_with_its_config, load_as_pretrained, logits, save_adapter, export_adapter_ckpt
    )

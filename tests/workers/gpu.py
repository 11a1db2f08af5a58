"""The `Bridge` on a GPU, with the layer spec that the machine gives it. transformers and peft judge it on the CPU."""

from contextlib import nullcontext
from functools import cache, wraps
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from peft import LoraConfig
from safetensors.torch import load_file

from mcore_bridge import Bridge, cpu_support
from mcore_bridge.architecture.megatron_args import stock_gaps, to_args
from mcore_bridge.checkpoints.checkpoint import Description
from mcore_bridge.live import exchange
from mcore_bridge.modeling.engine import default_spec
from mcore_bridge.modeling.ranks import device
from mcore_bridge.modeling.vision import transformers_inputs, with_sample_image
from tests.support import training
from tests.support.adapters import with_adapter
from tests.support.models import assert_close, assert_same_bits, load_model, logits_of, read_tensors, tokens
from tests.workers.live import loaded

SHARES_GROUPS = True
# transformers' gradients have no router loss, and its balancing biases stay where they are.
PLAIN_LOSS = {"moe_aux_loss_coeff": 0.0, "moe_router_bias_update_rate": 0.0}


def eagerly(function):
    """Megatron's fusions are torch.compile, which would spend seconds on each new model."""

    @wraps(function)
    def call(**arguments):
        with torch.compiler.set_stance("force_eager"):
            function(**arguments)

    return call


@cache
def architecture_of(source):
    return Description.of_folder(Path(source)).model.arch


def batch_for(source):
    """Tokens, and for a model with a tower an image among them, as a processor gives it: on the CPU."""
    if tower := architecture_of(source).tower:
        row, images = with_sample_image(tower, tokens()[0].tolist())
        return torch.tensor([row[:16]]), images
    return tokens(), None


def backward_in(reference, source):
    """The loss, and the gradients that it gives."""
    ids, images = batch_for(source)
    inputs = transformers_inputs(architecture_of(source).tower, ids, images) if images else {}
    loss = torch.nn.functional.cross_entropy(reference(ids, **inputs, use_cache=False).logits.mT, ids.roll(-1, 1))
    loss.backward()
    return loss.item(), {name: p.grad for name, p in reference.named_parameters() if p.grad is not None}


def descend(models, source):
    """One step that subtracts the gradient from the weights. Returns the loss and the gradient norm."""
    ids, images = batch_for(source)
    wrapped = training.wrap(models)
    settings = OptimizerConfig(optimizer="sgd", lr=1.0, weight_decay=0.0, clip_grad=1e9)
    optimizer = get_megatron_optimizer(settings, wrapped)
    loss = training.backward(wrapped, ids, **{"images": images} if images else {})
    return loss, float(optimizer.step()[1])


def assert_same_gradients(actual, expected):
    """Each within a thousandth of its own largest value, or within the rounding of the weight that it came from."""
    assert expected and actual.keys() >= expected.keys()
    errors = {name: (value - expected.get(name, 0)).abs().max().item() for name, value in actual.items()}
    limits = {name: 1e-3 * value.abs().max().item() for name, value in expected.items()}
    wrong = [f"{name} by {error:.2g}" for name, error in errors.items() if not error <= limits.get(name, 0) + 1e-6]
    assert not wrong, f"{len(wrong)} gradients differ: {wrong[-8:]}"


def assert_same_loss_and_norm(actual, expected):
    assert actual == pytest.approx(expected, 1e-4), f"The loss and the gradient norm are {actual}, not {expected}."


def norm_of(gradients):
    return torch.nn.utils.get_total_norm(list(gradients.values())).item()


def exported(bridge, models, **options):
    return dict(bridge.export_weights(models, device="cpu", **options))


def differences(before, after):
    return {name: (tensor - after[name]).detach() for name, tensor in before.items()}


@eagerly
def trains(source, reference, out, options):
    """Loads, computes, exports, takes a step and saves."""
    bridge, models = loaded(source, perform_initialization=False, mtp_loss_scaling_factor=0.0, **PLAIN_LOSS, **options)
    assert models[0].config.transformer_impl == options.get("transformer_impl", default_spec(architecture_of(source)))
    if architecture_of(source).moe and options.get("moe_grouped_gemm", True):
        grouped = "GroupedExperts" if models[0].config.transformer_impl == "local" else "TEGroupedMLP"
        last = models[0].decoder.layers[-1]
        assert type(getattr(last, "inner_layer", last).mlp.experts).__name__ == grouped
    ids, logits = torch.load(reference)
    assert_close(training.forward(models, ids)[..., :203], logits)
    tensors = dict(bridge.export_weights(models, dtype=torch.bfloat16, bucket_size="16KiB"))
    assert {tensor.device for tensor in tensors.values()} == {device()}
    assert_same_bits({name: tensor.cpu() for name, tensor in tensors.items()}, Path(source))

    outcome = descend(models, source)
    bridge.save_weights(models, out)
    before = load_model(source)
    loss, gradients = backward_in(before, source)
    after = dict(load_model(out).named_parameters())
    assert_same_gradients(differences(dict(before.named_parameters()), after), gradients)
    assert_same_loss_and_norm(outcome, (loss, norm_of(gradients)))


@eagerly
def trains_as_when_whole(source, options):
    """For the layers that transformers lacks. Two replicas with one batch have the gradient of one rank."""
    steps = []
    for sizes in ({}, options):
        parallel_state.destroy_model_parallel()
        bridge, models = loaded(source, **PLAIN_LOSS, **sizes)
        before, outcome = exported(bridge, models), descend(models, source)
        steps.append((differences(before, exported(bridge, models)), outcome))
    (expected, expected_outcome), (gradients, outcome) = steps
    assert all(gradient.any() for name, gradient in expected.items() if "eh_proj" in name or "fc_hidden" in name)
    assert_same_gradients(gradients, expected)
    assert_same_loss_and_norm(outcome, expected_outcome)


@eagerly
def trains_an_adapter(source, adapter, out, options):
    bridge, models = loaded(source, mtp_loss_scaling_factor=0.0, **PLAIN_LOSS, **options)
    bridge.add_lora(models, LoraConfig.from_pretrained(adapter))
    bridge.load_weights(models, adapter, peft_format=True)
    before = load_file(f"{adapter}/adapter_model.safetensors")
    peft = with_adapter(source, adapter)
    for name, parameter in peft.named_parameters():
        parameter.requires_grad_("lora_" in name)
    bridge.save_weights(models, out)
    with torch.no_grad():
        assert_close(logits_of(out), peft(tokens()).logits)

    outcome = descend(models, source)
    loss, gradients = backward_in(peft, source)
    gradients = {name.replace(".default", ""): gradient for name, gradient in gradients.items()}
    assert_same_gradients(differences(before, exported(bridge, models, peft_format=True)), gradients)
    assert_same_loss_and_norm(outcome, (loss, norm_of(gradients)))


def stock_twin(model, arch):
    """The same model from megatron-core's own spec and classes."""
    config, args = model.config, to_args(arch)
    spec = get_gpt_decoder_block_spec(config, use_transformer_engine=True)
    return GPTModel(
        config,
        spec,
        model.vocab_size,
        arch.max_positions,
        pre_process=model.pre_process,
        post_process=model.post_process,
        share_embeddings_and_output_weights=arch.tied_embeddings,
        position_embedding_type=args["position_embedding_type"],
        rotary_percent=args["rotary_percent"],
        rotary_base=args["rotary_base"],
    ).to(device())


def is_stock(arch):
    """Whether both versions of megatron-core give its logits with nothing of ours.

    A recurrent block needs its kernels, 0.16 runs MTP only with labels, and 0.21 adds a norm to plain queries.
    """
    return not (stock_gaps(arch) or arch.recurrent_block or arch.mtp_layers or (arch.latent and not arch.latent.q_rank))


def load_strictly(model, checkpoint):
    """With megatron-core's loader. A file may have spare `_extra_state` objects, which Megatron-LM ignores too."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(torch.nan)
    folder = f"{checkpoint}/iter_0000001"
    metadata = dist_checkpointing.load_content_metadata(folder)
    metadata["dp_cp_group"] = parallel_state.get_data_parallel_group(with_context_parallel=True)
    wanted = {"model": model.sharded_state_dict(metadata=metadata)}
    state, spare, absent = dist_checkpointing.load(wanted, folder, strict="return_all")
    spare = [key for key in spare if "._extra_state" not in key]
    assert not (absent or spare), f"The model also asks for {sorted(absent)[:4]}, and not for {sorted(spare)[:4]}."
    model.load_state_dict(state["model"], strict=True)
    assert not any(parameter.isnan().any() for parameter in model.parameters())


@eagerly
def loads_our_files(source, reference, converted, out, options):
    """Megatron's loader takes a conversion, and then what `save_checkpoint` wrote."""
    arch, bridge = architecture_of(source), Bridge.from_pretrained(source, perform_initialization=False, **options)
    (model,) = bridge.build_model(params_dtype=torch.float32)
    if model.config.transformer_impl == "transformer_engine" and is_stock(arch):
        model = stock_twin(model, arch)
    load_strictly(model, converted)
    ids, logits = torch.load(reference)
    assert_close(training.forward([model], ids)[..., :203], logits)

    models = bridge.build_model()
    bridge.load_weights(models, source)
    held, original = exported(bridge, models), read_tensors(Path(source))
    # Megatron holds the delta net's norm less 1, which bfloat16 rounds.
    rounded = {name: tensor for name, tensor in held.items() if ".linear_attn.norm." in name}
    assert_same_bits(held, original | rounded)
    assert all(tensor.dtype == torch.bfloat16 for tensor in rounded.values())
    if type(model) is GPTModel and (arch.scores.sinks or arch.learned_positions):  # It holds those in float32.
        bridge.load_weights(twin := stock_twin(models[0], arch), source)
        assert_same_bits(exported(bridge, twin), original)
    bridge.save_checkpoint(models, out)
    load_strictly(model, out)
    assert_same_bits(exported(bridge, [model], dtype="bf16"), held)


def learns_in_a_plain_loop(source, options, compiled=False, supported=False):
    """In bfloat16, with torch's optimizer and none of Megatron's wrappers. 64 tokens let fused attention run."""
    ids = tokens(64)
    with torch.no_grad():
        expected = torch.nn.functional.cross_entropy(load_model(source)(ids).logits.mT, ids.roll(-1, 1)).item()
    _, (model,) = loaded(source, torch_dtype="bfloat16", **PLAIN_LOSS, **options)
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=5e-3), []
    inputs = ids.to(device()), torch.arange(64, device=device()).expand_as(ids), None
    stance = nullcontext() if compiled else torch.compiler.set_stance("force_eager")
    with stance, cpu_support() if supported else nullcontext():
        for _ in range(3):
            optimizer.zero_grad()
            loss = model.train()(*inputs, labels=training.next_tokens(ids)).mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    assert losses[0] == pytest.approx(expected, 0.03), f"The loss is {losses[0]}, not {expected}."
    assert losses[2] < losses[1] < losses[0], losses


def exports_through_the_gpu(source, options):
    """The runner names no backend, so torch gives the world NCCL alone, which takes no tensor on the CPU."""
    bridge, models = loaded(source, torch_dtype="bfloat16", **options)
    asked = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exchange, "device", lambda: asked.append(True) or device())
        assert_same_bits(exported(bridge, models), Path(source))
        on_first = exported(bridge, models, rank0_only=True)
    assert asked and bool(on_first) == (dist.get_rank() == 0)

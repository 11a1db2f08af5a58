"""What only some families have, on real ranks."""

import copy
from functools import partial
from pathlib import Path

import torch
from megatron.core import tensor_parallel

from mcore_bridge import cpu_support
from mcore_bridge.checkpoints.checkpoint import Description
from mcore_bridge.modeling.vision import transformers_inputs, with_sample_image
from tests.support import training
from tests.support.models import (
    BALANCING_BIAS,
    assert_close,
    assert_same_bits,
    load_model,
    mtp_names,
    read_tensors,
    tokens,
)
from tests.workers.live import loaded


def transformers_block(model, tensors, prefix):
    """transformers' own decoder layer, with the weights under `prefix`."""
    state = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    block = copy.deepcopy(model.model.layers[-1])
    experts = range(len(block.mlp.experts.down_proj))
    gate, up, down = (
        torch.stack([state[f"mlp.experts.{e}.{kind}_proj.weight"] for e in experts]) for kind in ("gate", "up", "down")
    )
    state |= {"mlp.experts.gate_up_proj": torch.cat([gate, up], 1), "mlp.experts.down_proj": down}
    assert not block.load_state_dict(state, strict=False).missing_keys
    return block


def mtp_by_the_paper(source, ids, depths, in_module):
    """DeepSeek-V3's report, 2.2: h'(k, i) = M(k) [RMSNorm(h(k-1, i)); RMSNorm(Emb(t(i+k)))], h(k) = TRM(k)(h'(k)).

    The released weights have the embedding's half of M first. Yields each depth's input to the shared head.
    """
    model, tensors = load_model(source), {name: tensor.float() for name, tensor in read_tensors(Path(source)).items()}

    def norm(values, name):
        weight = tensors[f"{name}.weight"] + in_module  # Qwen's are centred on zero.
        return values * torch.rsqrt(values.square().mean(-1, keepdim=True) + model.config.rms_norm_eps) * weight

    settings = {}
    model.model.layers[-1].register_forward_pre_hook(lambda _, __, given: settings.update(given), with_kwargs=True)
    hidden = model.model(ids, use_cache=False).last_hidden_state
    for depth in range(depths):
        layer, (embedding_norm, hidden_norm, projection, final_norm) = mtp_names(in_module, depth)
        ahead = model.model.embed_tokens(ids.roll(-1 - depth, 1))
        joined = torch.cat([norm(ahead, embedding_norm), norm(hidden, hidden_norm)], -1)
        block = transformers_block(model, tensors, layer)
        hidden = norm(block(joined @ tensors[f"{projection}.weight"].T, **settings), final_norm)
        yield hidden[:, : -1 - depth]


def mtp_computes_what_the_paper_says(source, weights, in_module, options):
    bridge, (model,) = loaded(source, weights, **options)
    layers, outputs = model.mtp.layers if model.post_process else [], []
    for layer in layers:
        layer.final_layernorm.register_forward_hook(lambda _, __, output: outputs.append(output))
    with cpu_support(), torch.no_grad():
        training.forward([model], tokens(), labels=training.next_tokens(tokens()))
        assert len(outputs) >= len(layers)
        for output, expected in zip(outputs, mtp_by_the_paper(source, tokens(), len(layers), in_module), strict=False):
            if model.config.sequence_parallel:
                output = tensor_parallel.gather_from_sequence_parallel_region(output)
            assert_close(output.transpose(0, 1)[:, : expected.shape[1]], expected)
        for layer in layers:
            layer.eh_proj.weight += 1
    name = mtp_names(in_module, 0)[1][2] + ".weight"
    assert torch.equal(dict(bridge.export_weights([model]))[name], read_tensors(Path(source))[name].float() + 1)


def keeps_the_balancing_bias_in_a_bfloat16_model(source, out):
    bridge, models = loaded(source, torch_dtype="bfloat16", expert_model_parallel_size=2)
    with cpu_support():
        wrapped = training.wrap(models)
    exported = dict(bridge.export_weights(wrapped, dtype="bf16"))
    assert {tensor.dtype for name, tensor in exported.items() if name.endswith(BALANCING_BIAS)} == {torch.float32}
    assert_same_bits(exported, Path(source))
    bridge.save_checkpoint(wrapped, out)
    bridge, models = loaded(source, out, torch_dtype="bfloat16", expert_model_parallel_size=2)
    assert_same_bits(dict(bridge.export_weights(models)), Path(source))


def sees_images_as_transformers_does(source, options):
    """Two sequences with an image each, in different places. Then the tower's gradients."""
    _, models = loaded(source, moe_aux_loss_coeff=0.0, **options)
    tower, reference = Description.of_folder(Path(source)).model.arch.tower, load_model(source)
    row, image = with_sample_image(tower, tokens()[0].tolist())
    ids = torch.tensor([row, row[-3:] + row[:-3]])
    images = {name: torch.cat([value, -value if value.is_floating_point() else value]) for name, value in image.items()}
    expected = reference(ids, **transformers_inputs(tower, ids, images), use_cache=False).logits
    torch.nn.functional.cross_entropy(expected.mT, training.next_tokens(ids)).backward()
    with cpu_support():
        assert_close(training.forward(models, ids, images=images, runtime_gather_output=True)[..., :203], expected)
        models[0].forward = partial(models[0].forward, images=images)
        training.backward(training.wrap(models), ids)
    for name, parameter in models[0].visual.named_parameters() if models[0].pre_process else ():
        torch.testing.assert_close(parameter.main_grad, reference.model.get_parameter(name).grad, rtol=1e-3, atol=1e-5)


def sums_the_gradient_of_the_delta_nets_norm(source):
    _, models = loaded(source, tensor_model_parallel_size=2)
    reference = load_model(source)
    torch.nn.functional.cross_entropy(reference(tokens()).logits.mT, training.next_tokens(tokens())).backward()
    with cpu_support():
        training.backward(training.wrap(models), tokens())
    ours, theirs = models[0].decoder.layers[0].self_attention.out_norm, reference.model.layers[0].linear_attn.norm
    assert_close(ours.weight.main_grad, theirs.weight.grad, 1e-3)

"""What only some families have, on real ranks."""

import copy
import shutil
import tempfile
from functools import partial
from itertools import chain
from pathlib import Path

import pytest
import torch
from megatron.core import tensor_parallel

from mcore_bridge import BridgeError, cpu_support
from mcore_bridge.checkpoints.checkpoint import Description
from mcore_bridge.modeling.vision import transformers_inputs, with_sample_image
from tests.support import training
from tests.support.models import (
    BALANCING_BIAS,
    assert_close,
    assert_same_bits,
    edit_tensors,
    load_model,
    read_json,
    read_tensors,
    tokens,
)
from tests.support.mtp import stored_by
from tests.workers.gpu import eagerly
from tests.workers.live import loaded


def transformers_block(source, stored, n):
    """transformers' own decoder layer with the weights of an MTP layer, which take the place of its like in a copy."""
    with tempfile.TemporaryDirectory() as name:
        folder = shutil.copytree(source, Path(name) / "model")
        edit_tensors(
            folder, lambda own: own.update({twin: own[mtp].clone() for twin, mtp in stored.twins(own, n).items()})
        )
        return copy.deepcopy(load_model(folder).model.layers[stored.like])


def mtp_by_the_paper(source, ids, depths, stored):
    """DeepSeek-V3's report, 2.2: h'(k, i) = M(k) [RMSNorm(h(k-1, i)); RMSNorm(Emb(t(i+k)))], h(k) = TRM(k)(h'(k)).

    Most releases have the embedding's half of M first. Yields each depth's logits.
    """
    model, tensors = load_model(source), {name: tensor.float() for name, tensor in read_tensors(Path(source)).items()}

    def norm(values, name):
        weight = tensors[name] + stored.zero_centered
        return values * torch.rsqrt(values.square().mean(-1, keepdim=True) + model.config.rms_norm_eps) * weight

    settings = {}
    model.model.layers[stored.like].register_forward_pre_hook(
        lambda *given: settings.update(given[2]), with_kwargs=True
    )
    hidden = model.model(ids, use_cache=False).last_hidden_state
    for depth in range(depths):
        embedding_norm, hidden_norm, projection, final_norm = stored.weights_around(depth)
        halves = [norm(model.model.embed_tokens(ids.roll(-1 - depth, 1)), embedding_norm), norm(hidden, hidden_norm)]
        joined = torch.cat(halves[::-1] if stored.hidden_first else halves, -1)
        output = transformers_block(source, stored, depth)(joined @ tensors[projection].T, **settings)
        hidden = norm(output[0] if isinstance(output, tuple) else output, final_norm)
        head = stored.name(stored.head, depth) if stored.head else "lm_head"
        yield hidden[:, : -1 - depth] @ tensors[f"{head}.weight"].T


def mtp_computes_what_the_paper_says(source, weights, options):
    bridge, (model,) = loaded(source, weights, **options)
    stored = stored_by(read_json(Path(source) / "config.json")["model_type"])
    layers, outputs = model.mtp.layers if model.post_process else [], []
    if layers:
        model.output_layer.register_forward_hook(lambda _, __, output: outputs.append(output[0].clone()))
    with cpu_support(), torch.no_grad():
        training.forward([model], tokens(), labels=training.next_tokens(tokens()))
        assert len(outputs) == (len(layers) + model.post_process) * options.get("pipeline_model_parallel_size", 1)
        for output, expected in zip(outputs, mtp_by_the_paper(source, tokens(), len(layers), stored), strict=False):
            output = tensor_parallel.gather_from_tensor_model_parallel_region(output)
            assert_close(output.transpose(0, 1)[:, : expected.shape[1], : expected.shape[2]], expected)
        for layer in layers:
            layer.eh_proj.weight += 1
    name = stored.weights_around(0)[2]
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


@eagerly
def sees_images_as_transformers_does(source, options):
    """Two sequences with two images each, in different places. Then the tower's gradients."""
    _, models = loaded(source, moe_aux_loss_coeff=0.0, **options)
    tower, reference = Description.of_folder(Path(source)).model.arch.tower, load_model(source)
    row, image = with_sample_image(tower, tokens()[0].tolist())
    ids, pixels = torch.tensor([row + row, row[-3:] + row + row[:-3]]), image["pixel_values"]
    images = {name: torch.cat([value] * 4) for name, value in image.items()}
    images["pixel_values"] = torch.cat([pixels * factor for factor in (1, -1, 0.5, 2)])
    expected = reference(ids, **transformers_inputs(tower, ids, images), use_cache=False).logits
    torch.nn.functional.cross_entropy(expected.mT, training.next_tokens(ids).cpu()).backward()
    with cpu_support():
        assert_close(training.forward(models, ids, images=images, runtime_gather_output=True)[..., :203], expected)
        models[0].forward = partial(models[0].forward, images=images)
        training.backward(training.wrap(models), ids)
    for name, parameter in models[0].visual.named_parameters() if models[0].pre_process else ():
        assert parameter.requires_grad == ("audio" not in name), name
        parts = {name: slice(None)} if parameter.requires_grad else {}
        if (fused := tower.fused) and fused.holds(name):
            parts = {name.replace(fused.name, p): [*chain(*rows)] for p, rows in fused.rows().items()}
        for own, rows in parts.items():
            theirs = reference.base_model.get_parameter(own)
            expected = torch.zeros_like(theirs) if theirs.grad is None else theirs.grad
            torch.testing.assert_close(parameter.main_grad[rows].cpu(), expected, rtol=1e-3, atol=1e-5)


def sums_the_gradient_of_the_delta_nets_norm(source):
    _, models = loaded(source, tensor_model_parallel_size=2)
    reference = load_model(source)
    torch.nn.functional.cross_entropy(reference(tokens()).logits.mT, training.next_tokens(tokens())).backward()
    with cpu_support():
        training.backward(training.wrap(models), tokens())
    ours, theirs = models[0].decoder.layers[0].self_attention.out_norm, reference.model.layers[0].linear_attn.norm
    assert_close(ours.weight.main_grad, theirs.weight.grad, 1e-3)


def refuses_fixed_shapes_between_stages(source):
    with pytest.raises(BridgeError, match="Leave variable_seq_lengths on"):
        loaded(source, pipeline_model_parallel_size=2, variable_seq_lengths=False)

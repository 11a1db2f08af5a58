"""Packed and padded batches. transformers judges them by running each document alone."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from peft import LoraConfig

from mcore_bridge import BridgeError, cpu_support
from mcore_bridge.modeling.vision import transformers_inputs, with_sample_image
from tests.support.models import assert_close, load_model
from tests.workers.gpu import PLAIN_LOSS, architecture_of, differences, eagerly, exported
from tests.workers.live import loaded

SHARES_GROUPS = True
# Each row's padding on the left, and the lengths of its documents. Two are longer than a sliding window.
ROWS = [(3, [9, 7]), (0, [4, 1, 11]), (0, [6])]
WIDTH, TEMPERATURE = 21, 0.7


def collated(source):
    """The batch as a collator gives it, and each document's row, columns and image."""
    tower, generator = architecture_of(source).tower, torch.Generator().manual_seed(3)
    ids = torch.randint(200, (len(ROWS), WIDTH), generator=generator)
    mask, positions, documents = torch.zeros_like(ids), torch.zeros_like(ids), []
    for row, (start, lengths) in enumerate(ROWS):
        for length in lengths:
            columns, image = slice(start, start + length), None
            if tower and length > 8:
                tokens, image = with_sample_image(tower, ids[row, columns].tolist())
                ids[row, columns] = torch.tensor(tokens[:length])
                image["pixel_values"] = image["pixel_values"] * (row + 1)
            mask[row, columns], positions[row, columns] = 1, torch.arange(length)
            documents.append((row, columns, image))
            start += length
    labels = ids.masked_fill((positions == 2) | (mask == 0), -100)
    images = [image for *_, image in documents if image]
    batch = {name: torch.cat([image[name] for image in images]) for name in (images[0] if images else ())}
    return batch | {"input_ids": ids, "attention_mask": mask, "position_ids": positions, "labels": labels}, documents


def alone(reference, source, batch, documents):
    """transformers' logits in the batch's positions, and the labels that some token of their document predicts."""
    logits = torch.zeros(*batch["input_ids"].shape, 203)
    for row, columns, image in documents:
        ids = batch["input_ids"][row : row + 1, columns]
        more = transformers_inputs(architecture_of(source).tower, ids, image) if image else {}
        logits[row, columns] = reference(ids, **more, use_cache=False).logits[0]
    return logits, batch["labels"].masked_fill(batch["position_ids"] == 0, -100)


def run(models, batch, finish, **options):
    """What `finish` reports on the last stage, on every rank."""
    reports = get_forward_backward_func()(
        forward_step_func=lambda _, model: (model(**batch), finish),
        data_iterator=[None] * len(models),
        model=models,
        num_microbatches=parallel_state.get_pipeline_model_parallel_world_size(),
        seq_length=0,
        micro_batch_size=0,
        **options,
    )
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, reports[0] if reports else None)
    return gathered[-1]


def total(losses, count):
    return losses.sum(), count.int(), {"loss": (losses.sum() / count).item()}


def gradients_of(bridge, models, batch, finish):
    """The loss, and what a step at a rate of 1 subtracts."""
    before, wrapped = exported(bridge, models), bridge.wrap(models)
    settings = OptimizerConfig(optimizer="sgd", lr=1.0, weight_decay=0.0, clip_grad=0.0)
    optimizer = get_megatron_optimizer(settings, wrapped)
    loss = run([chunk.train() for chunk in wrapped], batch, finish, forward_only=False)["loss"]
    optimizer.step()
    return loss, before


def assert_same_step(bridge, models, out, reference, expected):
    """Each gradient within a share of its own largest value, or within the rounding of its weight."""
    expected.backward()
    bridge.save_weights(models, out)
    share = 3e-4 if architecture_of(out).recurrent_block else 1e-4
    actual = differences(dict(reference.named_parameters()), dict(load_model(out).named_parameters()))
    for name, parameter in reference.named_parameters():
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        limit = share * gradient.abs().max().item() + 5e-7
        torch.testing.assert_close(actual[name], gradient, rtol=0, atol=limit, msg=partial("{}: {}".format, name))


def built(source, options):
    return loaded(source, perform_initialization=False, mtp_loss_scaling_factor=0.0, **PLAIN_LOSS, **options)


@eagerly
def trains_packed(source, out, options):
    (bridge, models), reference = built(source, options), load_model(source)
    inputs, documents = collated(source)
    logits, labels = alone(reference, source, inputs, documents)
    expected = torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])
    with cpu_support():
        unlabelled = bridge.prepare_batch(**inputs | {"labels": None}) | {"runtime_gather_output": True}
        with torch.no_grad():
            found = run(models, unlabelled, lambda out, **_: out.cpu(), forward_only=True, collect_non_loss_data=True)
        assert_close(found[..., :203], logits.detach())
        batch = bridge.prepare_batch(**inputs)
        loss, _ = gradients_of(bridge, models, batch, partial(total, count=batch["loss_mask"].sum()))
    if parallel_state.get_context_parallel_world_size() == 1:  # Else it is that of one rank's tokens.
        assert abs(loss - expected.item()) < 1e-5
    assert_same_step(bridge, models, out, reference, expected)


@eagerly
def scores_tokens(source, out, options):
    """A loss of both log-probabilities and entropy, with another weight for each token."""
    (bridge, models), reference = built(source, options), load_model(source)
    inputs, documents = collated(source)
    logits, labels = alone(reference, source, inputs, documents)
    scored, choice = labels[:, 1:] >= 0, torch.distributions.Categorical(logits=logits[:, :-1] / TEMPERATURE)
    parts = choice.log_prob(labels[:, 1:].clamp(min=0)), choice.entropy()
    expected = torch.nn.functional.pad(torch.stack(parts) * scored, (1, 0))
    weights = torch.randn(expected.shape, generator=torch.Generator().manual_seed(4))
    marks = [inputs[name] for name in ("labels", "attention_mask", "position_ids")]

    def finish(logits):
        found = torch.stack(bridge.log_probs(logits, *marks, temperature=TEMPERATURE)).cpu()
        assert_close(found.detach(), expected.detach())
        return total((found * weights).to(logits.device), scored.sum())

    with cpu_support():
        gradients_of(bridge, models, bridge.prepare_batch(**inputs | {"labels": None}), finish)
    assert_same_step(bridge, models, out, reference, (expected * weights).sum() / scored.sum())


@eagerly
def routes_no_padding(source, options):
    """The router's loss and its balancing biases are the same, however much padding the batch needs."""
    ids, steps = torch.randint(200, (1, 20), generator=torch.Generator().manual_seed(3)), []
    one_row = {"input_ids": ids, "position_ids": torch.cat([torch.arange(17), torch.arange(3)])[None]}
    padded = {"input_ids": torch.cat([ids[:, :17], ids.roll(3)[:, :17]])}
    padded["attention_mask"] = torch.arange(17) < torch.tensor([[17], [3]])
    for inputs in (one_row, padded):
        balancing = {"moe_aux_loss_coeff": 1.0, "moe_router_load_balancing_type": "aux_loss"}
        bridge, models = loaded(source, **balancing, moe_router_bias_update_rate=0.1, **options)
        batch = bridge.prepare_batch(**inputs, labels=inputs["input_ids"])
        with cpu_support():
            _, before = gradients_of(bridge, models, batch, partial(total, count=batch["loss_mask"].sum()))
        steps.append(differences(before, exported(bridge, models)))
    assert any(change.any() for name, change in steps[0].items() if name.endswith("e_score_correction_bias"))
    torch.testing.assert_close(*steps, rtol=0, atol=1e-5)


def refuses_what_would_part_the_replicas(source):
    bridge, models = loaded(source)
    wrapped = bridge.wrap(models, use_distributed_optimizer=True)
    with pytest.raises(BridgeError, match="before wrap"):
        bridge.add_lora(wrapped, LoraConfig())
    with cpu_support(), pytest.raises(BridgeError, match="Give OptimizerConfig the same"):
        get_megatron_optimizer(OptimizerConfig(lr=1.0), wrapped).step()


def attend_across_ranks(query, key, value, _mask, *, packed_seq_params, **_):
    """Stands in for the attention kernel under context parallelism: it gathers the documents, and takes its part."""
    from torch.distributed.nn.functional import all_gather

    group, ends = parallel_state.get_context_parallel_group(), packed_seq_params.cu_seqlens_q_padded
    sizes, outputs = (ends.diff() // group.size()).tolist(), []
    parts = [[part.split(sizes) for part in all_gather(t.contiguous(), group)] for t in (query, key, value)]
    for document in range(len(sizes)):
        halves = [[of_rank[document].chunk(2) for of_rank in of_tensor] for of_tensor in parts]
        whole = [torch.cat([*(h[0] for h in own), *(h[1] for h in own[::-1])]).transpose(0, 1) for own in halves]
        output = torch.nn.functional.scaled_dot_product_attention(*whole, is_causal=True, enable_gqa=True)
        pieces = output.transpose(0, 1).chunk(2 * group.size())
        outputs += pieces[group.rank()], pieces[-1 - group.rank()]
    return torch.cat(outputs).flatten(1)


def with_context_parallelism(test, **arguments):
    from megatron.core.extensions.transformer_engine import TEDotProductAttention

    with mock.patch.object(TEDotProductAttention, "forward", staticmethod(attend_across_ranks)):
        globals()[test](**arguments)

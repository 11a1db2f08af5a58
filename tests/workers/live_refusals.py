"""Masks, overflows and failing disks on real ranks. A refusal must reach every rank, or the case hangs."""

import resource
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig

from mcore_bridge import Bridge, BridgeError, cpu_support
from mcore_bridge.modeling.ranks import world
from tests.support import training
from tests.support.models import assert_close, load_model, tokens
from tests.workers.live import loaded


def keeps_documents_apart(source, options):
    """Stages after the first get no tokens, as in Megatron-LM."""
    _, models = loaded(source, **options)
    ids, reference = tokens(20), load_model(source)
    mask = ~torch.block_diag(torch.ones(7, 7), torch.ones(13, 13)).tril().bool()[None, None]
    positions = torch.cat([torch.arange(7), torch.arange(13)]).expand_as(ids)

    def step(_, model):
        inputs = (ids, positions) if model.pre_process else (None, None)
        with pytest.raises(BridgeError, match=r"call for bool\[2, 1, 20, 20\]"):
            model(*inputs, mask[..., :10, :10])
        return model(*inputs, mask, runtime_gather_output=True), lambda output, non_loss_data: output

    with torch.no_grad(), cpu_support():
        expected = torch.cat([reference(part).logits for part in ids.split([7, 13], 1)], 1)
        outputs = training.schedule(models, ids, step, forward_only=True, collect_non_loss_data=True)
    if models[-1].post_process:
        assert_close(outputs[0][..., :203], expected)


def refused_alike(work, saying):
    with pytest.raises(BridgeError, match=saying) as caught:
        work()
    assert len(set(world().gather(str(caught.value)))) == 1


def refuses_an_overflow_on_one_rank(source, out, options):
    bridge, models = loaded(source, **options)
    weight, last = models[0].decoder.layers[-1].self_attention.linear_proj.weight.data, dist.get_rank() == 1
    message = r"model.layers.3.self_attn.o_proj.weight holds 70000, which is too large for float16"
    weight[-1, -1] = 7e4 if last else 0
    refused_alike(lambda: next(bridge.export_weights(models, dtype="float16")), message)
    refused_alike(lambda: next(bridge.export_weights(models, dtype="float16", rank0_only=True)), message)
    bridge.save_weights(models, out)
    half = Bridge.from_pretrained(source, torch_dtype="float16", **options)
    refused_alike(lambda: half.load_weights(half.build_model(), out), f"{message}.*partly filled")
    weight[-1, -1] = torch.inf if last else 0
    refused_alike(lambda: next(bridge.export_weights(models, quant_method="fp8")), "cannot be quantised")

    weight[-1, -1] = 0
    bridge.add_lora(models, LoraConfig(target_modules=["o_proj"]))
    factors = models[0].lora_factors[-1]
    factors.lora_B.data.fill_(1)
    factors.lora_A.data[0, 0, -1] = 1e5 if last else 0
    for peft_format in (False, True):
        exported = bridge.export_weights(models, dtype="float16", rank0_only=True, peft_format=peft_format)
        refused_alike(exported.__next__, "o_proj.* too large for float16")
    merged = dict(bridge.export_weights(models))
    for name, tensor in bridge.export_weights(models, dtype="bfloat16", bucket_size=4096):
        assert torch.equal(tensor, merged[name].bfloat16()), name


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size or limits[0], limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def survives_a_failing_disk(source, out, options):
    """At the smaller size rank 0 fails on a file that it alone writes, and at the larger on its shards."""
    bridge, models = loaded(source, **options)
    for rank, size in ((rank, size) for rank in range(dist.get_world_size()) for size in (500, 20_000)):
        with files_of_at_most(size if rank == dist.get_rank() else None):
            refused_alike(lambda: bridge.save_checkpoint(models, Path(out, "saved")), "saved: File too large")
        dist.barrier()
        assert not list(Path(out).glob("*"))
        dist.barrier()
    bridge.save_checkpoint(models, Path(out, "saved"))
    assert Path(out, "saved/latest_checkpointed_iteration.txt").exists()

"""The forms of an export, on one rank or on several."""

from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig

from mcore_bridge import Bridge, BridgeError
from mcore_bridge.modeling.ranks import world
from tests.support.models import assert_same_bits, load_model, maker_of


def loaded(source, **options):
    bridge = Bridge.from_pretrained(source, **options)
    models = bridge.build_model(perform_initialization=False)
    bridge.load_weights(models, source)
    return bridge, models


@contextmanager
def traffic():
    """A list of the sizes of all that this rank's collectives are given to fill."""
    sizes = []

    def counted(real):
        return lambda tensor, *args, **options: (sizes.append(tensor.nbytes), real(tensor, *args, **options))[1]

    with pytest.MonkeyPatch.context() as patch:
        for name in ("broadcast", "all_to_all_single", "all_reduce"):
            patch.setattr(dist, name, counted(getattr(dist, name)))
        yield sizes


def outline(pairs):
    return [(name, tensor.shape, tensor.dtype) for name, tensor in pairs]


def assert_forms_agree(bridge, models, batch_size=3000, **options):
    """The description, the batches and the stream, to all ranks and to the first. Returns the batches' names."""
    options["device"] = "cpu"
    described = bridge.describe_weights(models, **options)
    whole = list(bridge.export_weights(models, **options))
    assert described == outline(whole) == bridge.describe_weights(models, rank0_only=True, **options)
    batches = list(bridge.export_batches(models, batch_size, **options))
    assert outline(pair for batch in batches for pair in batch) == described
    assert_same_bits(dict(pair for batch in batches for pair in batch), dict(whole))
    on_first = []
    for batch in bridge.export_batches(models, batch_size, rank0_only=True, bucket_size=8192, **options):
        dist.barrier()  # It would hang if one rank were a bucket ahead.
        on_first.append(batch)
    assert list(map(outline, on_first)) == [outline(batch) if dist.get_rank() == 0 else [] for batch in batches]
    if dist.get_rank() == 0:
        assert_same_bits(dict(pair for batch in on_first for pair in batch), dict(whole))
    return [[name for name, _ in batch] for batch in batches]


def fills_transformers_modules(source, options):
    bridge, models = loaded(source, torch_dtype="float32", **options)
    exported = dict(bridge.export_weights(models, fused_experts=True, device="cpu", bucket_size=8192))
    assert bridge.describe_weights(models, fused_experts=True) == outline(exported.items())
    reference = load_model(source)
    expected = maker_of(reference.config.model_type).in_memory(reference)
    if reference.config.tie_word_embeddings:
        del expected["lm_head.weight"]
    mtp = ("mtp.", "model.layers.4.", "model.layers.5.")
    assert_same_bits({n: tensor for n, tensor in exported.items() if n in expected or not n.startswith(mtp)}, expected)


def has_forms_that_agree(source, options):
    bridge, models = loaded(source, **options)
    with traffic() as sizes:
        bridge.describe_weights(models, fused_experts=True, dtype="float32")
    assert not sizes
    for form in ({}, {"dtype": "float16", "fused_experts": True}, {"quant_method": "fp8"}):
        assert_forms_agree(bridge, models, **form)
    bridge.add_lora(models, LoraConfig(r=2, target_modules=["o_proj"], target_parameters=["experts.gate_up_proj"]))
    assert_forms_agree(bridge, models, 500, peft_format=True)


def refuses_options_that_differ(source):
    bridge, models = loaded(source, expert_model_parallel_size=2)
    second = world().rank == 1
    with pytest.raises(BridgeError, match="fused_experts is False on rank 0 and True on rank 1"):
        next(bridge.export_weights(models, fused_experts=second))
    with pytest.raises(BridgeError, match="batch_size is 1 on rank 0 and 2 on rank 1"):
        next(bridge.export_batches(models, 1 + second))
    with pytest.raises(BridgeError, match="fuse is no option"):
        bridge.describe_weights(models, **{"fuse": True} if second else {})
    assert all(tensor.dtype == torch.bfloat16 for _, tensor in bridge.export_weights(models))

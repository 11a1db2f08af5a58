"""`export_changes`, on one rank or on several. Whole exports are the oracle."""

import zlib
from itertools import islice

import pytest
import torch
from peft import LoraConfig

from mcore_bridge import BridgeError
from mcore_bridge.live import changes
from mcore_bridge.live.shards import find_shards
from mcore_bridge.modeling.ranks import world
from tests.support.models import assert_same_bits
from tests.workers.exports import loaded, traffic


def bits(tensor):
    return tensor.reshape(-1).view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def nudge(models, seed, share=0.05, only=""):
    """Changes some values of each tensor, alike on all its replicas, and in the padding too. Twice is undone."""
    tensors = [dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers()) for model in models]
    for shard in {(shard.key, shard.box): shard for shard in find_shards(models) if only in shard.key}.values():
        generator = torch.Generator().manual_seed(seed + zlib.crc32(shard.key.encode()))
        chosen = torch.rand(shard.info.shape, generator=generator, device="cpu") < share
        own = bits(shard.of(tensors[shard.parameter[0]][shard.parameter[1]]))
        if own.any() or not shard.key.endswith(".bias"):  # Those that only Megatron has must stay zero.
            own ^= 3 * chosen[tuple(slice(span.start, span.stop) for span in shard.box)].reshape(-1).to(own)


def apply(state, found):
    for name, shape, indices, values in found:
        if indices is None:
            assert values.shape == shape
            state[name] = values.clone()
        else:
            assert state[name].shape == shape
            state[name].view(-1)[indices] = values
    return state


class Receiver:
    """Holds each call to exactly the difference between two whole exports."""

    def __init__(self, bridge, models, **options):
        self.bridge, self.models, self.options, self.state = bridge, models, options, {}

    def call(self, **more):
        return self.bridge.export_changes(self.models, **self.options | more)

    def export(self):
        return dict(self.bridge.export_weights(self.models, **self.options))

    def sync(self, index=torch.int32, **more):
        """Returns how many tensors came as indices, and how many whole."""
        found, now = list(self.call(**more)), self.export()
        differ = {
            name: (bits(tensor) != bits(self.state[name])).nonzero()[:, 0] if self.state else range(tensor.numel())
            for name, tensor in now.items()
        }
        assert [name for name, *_ in found] == [name for name in now if len(differ[name])]
        for name, _, indices, values in found:
            assert (indices is None) == (len(differ[name]) * (index.itemsize + values.itemsize) > now[name].nbytes)
            assert indices is None or (indices.dtype == index and torch.equal(indices.long(), differ[name]))
        if now:
            assert_same_bits(apply(self.state, found), now)
        whole = sum(indices is None for _, _, indices, _ in found)
        return len(found) - whole, whole


def follows(source, options, **form):
    bridge, models = loaded(source, **options)
    receiver = Receiver(bridge, models, **form)
    receives = world().rank == 0 or not form.get("rank0_only")
    assert receiver.sync() == (0, len(receiver.state))
    nudge(models, 1)
    assert (receiver.sync(bucket_size=2048)[0] > 10) == receives
    assert receiver.sync() == (0, 0)
    nudge(models, 2, 0.34)  # about where a whole tensor becomes smaller
    assert any(receiver.sync()) == receives


def follows_in_each_form(source, options):
    follows(source, options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(changes, "PIECE_BYTES", 700)
        follows(source, options, rank0_only=True, fused_experts=True, dtype="float32")


def follows_an_adapter(source, options, dtype=None):
    bridge, models = loaded(source, **options)
    bridge.add_lora(models, LoraConfig(r=2, target_modules=["k_proj"], target_parameters=["experts.gate_up_proj"]))
    receiver = Receiver(bridge, models, dtype=dtype)
    receiver.sync()
    for name, factor in models[0].lora_factors.named_parameters():
        if "lora_B" in name:
            factor.data[:, 1] = 0.5
    assert receiver.sync()[0] >= 4
    assert receiver.sync() == (0, 0)


def sends_again_what_was_not_read(source, options, rank0_only=False):
    bridge, models = loaded(source, **options)
    receiver = Receiver(bridge, models, rank0_only=rank0_only)

    def abandon(count=9):
        return list(islice(receiver.call(bucket_size=1024), count))

    abandon()
    assert receiver.sync()[0] == 0
    nudge(models, 1)
    abandon()
    count = receiver.sync()  # Exactly what it would have been.
    for second in (2, 3):  # It changes back, or changes again.
        nudge(models, 2)
        partly = apply({name: tensor.clone() for name, tensor in receiver.state.items()}, abandon())
        nudge(models, second)
        found = list(receiver.call())
        if now := receiver.export():
            assert_same_bits(apply(partly, found), now)
            assert_same_bits(apply(receiver.state, found), now)
    assert receiver.sync() == (0, 0)

    nudge(models, 1)  # The same positions as before. One rank takes every item, but does not ask for more.
    taken = list(islice(receiver.call(), sum(count) if world().rank == 0 else None))
    assert receiver.sync() == count and len(taken) == sum(count)


def refuses_a_call_that_was_overtaken(source, options):
    bridge, models = loaded(source, **options)
    receiver = Receiver(bridge, models)
    for more in ({}, {"from_scratch": True}):
        nudge(models, 1)
        next(older := receiver.call())
        list(receiver.call(**more))
        with pytest.raises(BridgeError, match="called again before this call had ended"):
            next(older)


def starts_again_if_any_rank_asks(source):
    receiver = Receiver(*loaded(source, tensor_model_parallel_size=2))
    receiver.sync()
    receiver.state = {}
    assert receiver.sync(from_scratch=world().rank == 1) == (0, len(receiver.state))


def replicas_share_the_copy(source):
    bridge, models = loaded(source)
    receiver = Receiver(bridge, models)
    receiver.sync()
    total = sum(tensor.nbytes for tensor in receiver.state.values())
    kept = world().gather(sum(copy.values.nbytes for copy in changes._baselines[models[0]]._copies.values()))
    assert sum(kept) == total and max(kept) < 0.6 * total
    nudge(models, 1, 0.03)
    with traffic() as sizes:
        list(receiver.call())
    assert 0.08 * total < sum(sizes) < 0.13 * total

"""Trains a step under torch's real FSDP, and saves as each trainer does."""

from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.support.models import load_model, tokens

TRUTH = "truth.safetensors"


def trained(source, out, mesh_sizes, lora=None):
    """The model and its optimizer after a step. Its whole tensors are then in `TRUTH`."""
    model = load_model(source).train()
    layers = model.model.layers
    if lora:
        model = get_peft_model(model, LoraConfig(**lora, init_lora_weights=False))
    mesh = init_device_mesh("cpu", tuple(mesh_sizes.values()), mesh_dim_names=tuple(mesh_sizes))
    if "tp" in mesh_sizes:
        plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        for layer in layers:
            parallelize_module(layer.mlp, mesh["tp"], plan)
        mesh = mesh["fsdp"]
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2, foreach=False)
    model(input_ids=tokens(), labels=tokens(), use_cache=False).loss.backward()
    optimizer.step()
    whole = {n: t.full_tensor() if hasattr(t, "full_tensor") else t for n, t in model.state_dict().items()}
    states = ((name, optimizer.state[p]) for name, p in model.named_parameters() if p.requires_grad)
    moments = {f"{name}/{kind}": own[kind].full_tensor() for name, own in states for kind in ("exp_avg", "exp_avg_sq")}
    if dist.get_rank() == 0:
        Path(out).mkdir()
        save_file({name: tensor.clone() for name, tensor in whole.items()}, Path(out) / TRUTH)
        save_file(moments, Path(out) / "moments.safetensors")
    dist.barrier()
    return model, optimizer


def save_as_verl(state, model, folder):
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(state, folder / f"model_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt")
    if dist.get_rank() == 0:
        model.config.save_pretrained(folder / "huggingface")


def saves_in_every_way(source, out, mesh_sizes):
    from accelerate import FullyShardedDataParallelPlugin, PartialState
    from accelerate.utils import save_fsdp_model, save_fsdp_optimizer

    (model, optimizer), out = trained(source, out, mesh_sizes), Path(out)
    weights, state = get_state_dict(model, optimizer)
    flat = get_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True))[1]
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=out / "nested")
    dcp.save({"app": {"net": weights, "adam": state}}, checkpoint_id=out / "own-names")
    dcp.save({**weights, "adam": flat, "train_state": {"step": torch.tensor(1)}}, checkpoint_id=out / "flat/step-1")
    dcp.save({"model_state": {"model": weights}}, checkpoint_id=out / "slime/iter_0000001/model")
    dcp.save({"optim_state": {"optim": state}}, checkpoint_id=out / "slime/iter_0000001/optimizer")
    (out / "slime/latest_checkpointed_iteration.txt").write_text("1")
    save_as_verl(model.state_dict(), model, actor := out / "verl/global_step_1/actor")
    torch.save(optimizer.state_dict(), actor / f"optim_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt")
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    save_fsdp_model(plugin, ranks := PartialState(cpu=True), model, folder := str(out / "trainer/checkpoint-1"))
    save_fsdp_optimizer(plugin, ranks, optimizer, model, folder)


def saves_an_adapter(source, out, lora):
    model, _ = trained(source, out, {"fsdp": dist.get_world_size()}, lora)
    save_as_verl(model.state_dict(), model, actor := Path(out) / "verl/global_step_1/actor")
    factors = {name: tensor for name, tensor in model.state_dict().items() if "lora_" in name}
    dcp.save({"model": factors}, checkpoint_id=Path(out) / "trainer/checkpoint-1/pytorch_model_fsdp_0")
    whole = {name.replace(".default", ""): tensor.full_tensor() for name, tensor in factors.items()}
    if dist.get_rank() == 0:
        for folder in (actor / "lora_adapter", Path(out) / "trainer/checkpoint-1"):
            model.peft_config["default"].save_pretrained(folder)
        save_file(whole, actor / "lora_adapter/adapter_model.safetensors")


def saves_sharded_tensors(source, out):
    """What the first FSDP gives when it has no mesh. It cannot run on a CPU, so torch's own sharding cuts them."""
    model, ranks = load_model(source), dist.get_world_size()
    spec = ChunkShardingSpec(0, [f"rank:{rank}/cpu" for rank in range(ranks)])
    state = {name: spec.shard(tensor, process_group=dist.group.WORLD) for name, tensor in model.state_dict().items()}
    assert all(isinstance(tensor, sharded_tensor.ShardedTensor) for tensor in state.values())
    save_as_verl(state, model, Path(out))

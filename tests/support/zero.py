"""ZeRO checkpoints for any number of ranks, cut with torch as DeepSpeed cuts them."""

import torch
from torch.nn.functional import pad


def _shares(tensor, world):
    return pad(tensor.flatten(), (0, -tensor.numel() % world)).chunk(world)


def write_zero(folder, stage, world, groups, frozen=None, *, alignment=1, keep_padding=False, sub_group=2, step=3):
    """`groups` are dicts of float32 master weights, and `frozen` is one of bfloat16 weights."""
    folder.mkdir(parents=True, exist_ok=True)
    frozen = frozen or {}
    masters = {name: tensor for group in groups for name, tensor in group.items()}
    module = {name: tensor.bfloat16() for name, tensor in (masters | frozen).items()}
    model = {
        "module": {name: tensor.new_empty(0) for name, tensor in module.items()} if stage == 3 else module,
        "param_shapes": [{name: tensor.shape for name, tensor in group.items()} for group in groups],
        "frozen_param_shapes": {name: tensor.shape for name, tensor in frozen.items()} if stage > 1 else None,
        "global_steps": step,
        "dp_world_size": world,
        "mp_world_size": 1,
        "ds_config": {"zero_optimization": {"stage": stage}},
    }
    if stage < 3:
        torch.save(model, folder / "mp_rank_00_model_states.pt")
    for rank in range(world):
        adam = {"state": {0: {"step": torch.tensor(float(step))}}}
        if stage == 3:
            fragments = {name: _shares(tensor, world)[rank].clone() for name, tensor in frozen.items()}
            name = f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt"
            torch.save(model | {"frozen_param_fragments": fragments}, folder / name)
            shares = [_shares(tensor, world)[rank] for tensor in masters.values()]
            flat = [torch.cat(shares[at : at + sub_group]) for at in range(0, len(shares), sub_group)]
            state = {"partition_count": world, "fp32_flat_groups": flat, "optimizer_state_dict": adam}
        else:
            state = {
                "partition_count": [world] * len(groups),
                "single_partition_of_fp32_groups": [_stretch(g, rank, world, alignment, keep_padding) for g in groups],
                "base_optimizer_state": adam,
            }
            if alignment > 1:
                state["param_alignment_paddings"] = [[-t.numel() % alignment for t in g.values()] for g in groups]
        torch.save({"optimizer_state_dict": state}, folder / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    return folder


def _stretch(group, rank, world, alignment, keep_padding):
    flat = torch.cat([pad(tensor.flatten(), (0, -tensor.numel() % alignment)) for tensor in group.values()])
    stretch = pad(flat, (0, -len(flat) % (2 * world))).chunk(world)[rank].clone()
    return stretch if keep_padding else stretch[: max(len(flat) - rank * len(stretch), 0)]

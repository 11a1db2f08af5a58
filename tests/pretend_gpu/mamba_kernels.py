"""Stand-ins for the two kernels of mamba-ssm that Megatron's mixer trains with, written from their documentation."""

import torch
from torch.nn import functional


def split_conv1d_scan(
    zxbcdt, conv_weight, conv_bias, dt_bias, A, D, chunk_size, activation, headdim, ngroups, norm_before_gate, seq_idx
):
    """A token at a time. Gives the gated output, which the mixer norms itself."""
    assert activation == "silu" and not norm_before_gate and seq_idx is None
    channels = len(A) * headdim
    z, mixed, dt = zxbcdt.float().split([channels, len(conv_weight), len(A)], -1)
    windows = functional.pad(mixed, (0, 0, conv_weight.shape[1] - 1, 0)).unfold(1, conv_weight.shape[1], 1)
    mixed = functional.silu((windows * conv_weight.float()).sum(-1) + conv_bias.float())
    x, dt = mixed[..., :channels].unflatten(-1, (-1, headdim)), functional.softplus(dt + dt_bias)
    B, C = mixed[..., channels:].unflatten(-1, (2, ngroups, -1)).repeat_interleave(len(A) // ngroups, -2).unbind(-3)
    state, outputs = 0, []
    for t in range(x.shape[1]):
        step = dt[:, t, :, None, None]
        state = state * (step * A[:, None, None]).exp() + step * x[:, t, :, :, None] * B[:, t, :, None]
        outputs.append((state * C[:, t, :, None]).sum(-1) + D.float()[:, None] * x[:, t])
    return (torch.stack(outputs, 1).flatten(-2) * functional.silu(z)).to(zxbcdt.dtype)


class GatedNorm(torch.nn.Module):
    """With the `sharded_state_dict` of Megatron's subclass, which cannot be made without mamba-ssm."""

    def __init__(self, size, eps, group_size, norm_before_gate, device, dtype):
        super().__init__()
        self.eps, self.group_size = eps, group_size
        self.weight = torch.nn.Parameter(torch.ones(size, device=device, dtype=dtype))

    def forward(self, values):
        groups = values.float().unflatten(-1, (-1, self.group_size))
        normed = groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + self.eps)
        return (normed.flatten(-2) * self.weight).to(values.dtype)

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        from megatron.core import parallel_state
        from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint

        groups = {"tp_group": parallel_state.get_tensor_model_parallel_group(), "dp_cp_group": metadata["dp_cp_group"]}
        state = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(state, prefix, {"weight": 0}, sharded_offsets, **groups)


# What to set in `megatron.core.ssm.mamba_mixer`.
STAND_INS = {
    "HAVE_MAMBA_SSM": True,
    "mamba_split_conv1d_scan_combined": split_conv1d_scan,
    "ExtendedRMSNorm": GatedNorm,
}

"""F Lite's transformer. The names of its weights and of its config's keys are those of the published models."""

from typing import Any

import torch
from diffusers.configuration_utils import ConfigMixin, register_to_config
from diffusers.models.modeling_utils import ModelMixin
from torch import Tensor, nn
from torch.nn.functional import pad, rms_norm, scaled_dot_product_attention

REGISTERS, ROPE_SIDE, EPSILON = 16, 512, 1e-6


def rotary_angles(rows: int, columns: int, head_dim: int, base: float, device: torch.device) -> Tensor:
    """(rows, columns, head_dim / 2): the row's angles, then the column's."""
    half = head_dim // 2
    rates = base ** -(torch.arange(0, half, 2, device=device, dtype=torch.float32) / half)
    down, across = (torch.arange(length, device=device)[:, None] * rates for length in (rows, columns))
    return torch.cat(torch.broadcast_tensors(down[:, None], across[None]), dim=-1)


def _rms(values: Tensor) -> Tensor:
    return rms_norm(values.float(), values.shape[-1:], eps=EPSILON)


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.float().chunk(2, dim=-1)
    return torch.cat([first * cos + second * sin, second * cos - first * sin], dim=-1)


def _split(projected: Tensor, parts: int, heads: int) -> tuple[Tensor, ...]:
    """Each part is (batch, heads, tokens, head_dim)."""
    split: tuple[Tensor, ...] = projected.unflatten(-1, (parts, heads, -1)).permute(2, 0, 3, 1, 4).unbind()
    return split


def _attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    queries, keys = _rms(queries).to(values.dtype), _rms(keys).to(values.dtype)
    return scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)


class ModulatedNorm(nn.Module):
    def __init__(self, width: int, has_weight: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width)) if has_weight else None

    def forward(self, tokens: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        normal = _rms(tokens) if self.weight is None else _rms(tokens) * self.weight
        return normal.to(tokens.dtype) * (1 + scale) + shift


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int, bias: bool, residual_v: bool) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.proj = nn.Linear(width, 3 * width, bias), nn.Linear(width, width, bias=False)
        self.lambda_param = nn.Parameter(torch.tensor([0.5])) if residual_v else None

    def forward(self, tokens: Tensor, cos: Tensor, sin: Tensor, first_values: Tensor | None) -> tuple[Tensor, Tensor]:
        queries, keys, values = _split(self.qkv(tokens), 3, self.heads)
        if self.lambda_param is not None and first_values is not None:
            own = self.lambda_param.to(values.dtype)
            values = own * values + (1 - own) * first_values
        return self.proj(_attend(_rotated(queries, cos, sin), _rotated(keys, cos, sin), values)), values


class CrossAttention(nn.Module):
    def __init__(self, width: int, heads: int, bias: bool, context_width: int) -> None:
        super().__init__()
        self.heads = heads
        self.q, self.context_kv = nn.Linear(width, width, bias), nn.Linear(context_width, 2 * width, bias)
        self.proj = nn.Linear(width, width, bias=False)

    def forward(self, tokens: Tensor, context: Tensor) -> Any:
        (queries,) = _split(self.q(tokens), 1, self.heads)
        return self.proj(_attend(queries, *_split(self.context_kv(context), 2, self.heads)))


class Block(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, heads, bias = config.hidden_size, config.num_heads, config.train_bias_and_rms
        inner = int(width * config.mlp_ratio)
        self.norm1, self.norm2, self.norm3 = (ModulatedNorm(width, bias) for _ in range(3))
        self.self_attn = SelfAttention(width, heads, bias, config.residual_v)
        self.cross_attn = CrossAttention(width, heads, bias, config.cross_attn_input_size)
        self.mlp = nn.Sequential(nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width))
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 9 * width))

    def forward(
        self, tokens: Tensor, context: Tensor, time: Tensor, cos: Tensor, sin: Tensor, first_values: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        shifts, scales, gates = self.adaLN_modulation(time).unflatten(-1, (3, 3, 1, -1)).permute(2, 1, 0, 3, 4)
        attended, values = self.self_attn(self.norm1(tokens, shifts[0], scales[0]), cos, sin, first_values)
        tokens = tokens + gates[0] * attended
        tokens = tokens + gates[1] * self.cross_attn(self.norm2(tokens, shifts[1], scales[1]), context)
        return tokens + gates[2] * self.mlp(self.norm3(tokens, shifts[2], scales[2])), values


class DiT(ModelMixin, ConfigMixin):  # type: ignore[misc]
    _supports_gradient_checkpointing = True
    _keys_to_ignore_on_load_unexpected = (r"^rope\.",)

    @register_to_config  # type: ignore[untyped-decorator]
    def __init__(
        self,
        in_channels: int = 4,
        patch_size: int = 2,
        hidden_size: int = 1152,
        depth: int = 28,
        num_heads: int = 16,
        mlp_ratio: float = 4.0,
        cross_attn_input_size: int = 128,
        residual_v: bool = False,
        train_bias_and_rms: bool = True,
        use_rope: bool = True,
        rope_base: float = 10_000,
        gradient_checkpoint: bool = False,  # The run decides this.
        dynamic_softmax_temperature: bool = False,  # No effect: it scales keys that are then normalised.
    ) -> None:
        super().__init__()
        if not use_rope:
            raise ValueError("use_rope is false, and tunerd supports only F Lite models with rotary embeddings")
        width = hidden_size
        self.patch_embed = nn.ModuleDict({"patch_proj": nn.Conv2d(in_channels, width, patch_size, patch_size)})
        self.register_tokens = nn.Parameter(torch.randn(1, REGISTERS, width))
        self.time_embed = nn.Sequential(nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width))
        self.blocks = nn.ModuleList(Block(self.config) for _ in range(depth))
        self.final_modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 2 * width))
        self.final_norm = ModulatedNorm(width, train_bias_and_rms)
        self.final_proj = nn.Linear(width, patch_size**2 * in_channels)
        self.gradient_checkpointing = False

    def forward(self, latents: Tensor, context: Tensor, times: Tensor) -> Any:
        """`times` are from 0, for a clean image, to 1."""
        config, patches = self.config, self.patch_embed["patch_proj"](latents)
        batch, width, rows, columns = patches.shape
        tokens = torch.cat([self.register_tokens.to(patches.dtype).expand(batch, -1, -1), patches.flatten(2).mT], 1)
        rates = 10_000 ** -(torch.arange(width // 2, device=times.device, dtype=torch.float32) / (width // 2))
        phases = 1000 * times.float()[:, None] * rates
        time = self.time_embed(torch.cat([phases.cos(), phases.sin()], dim=-1).to(tokens.dtype))
        angles = rotary_angles(rows, columns, width // config.num_heads, config.rope_base, times.device)
        angles = pad(angles.flatten(0, 1), (0, 0, REGISTERS, 0))
        shared, first_values = (context, time, angles.cos(), angles.sin()), None
        for block in self.blocks:
            if self.gradient_checkpointing and torch.is_grad_enabled():
                tokens, values = self._gradient_checkpointing_func(block, tokens, *shared, first_values)
            else:
                tokens, values = block(tokens, *shared, first_values)
            if first_values is None and config.residual_v:
                first_values = values.contiguous()  # A view would keep the queries and keys alive.
        shift, scale = self.final_modulation(time)[:, None].chunk(2, dim=-1)
        output = self.final_proj(self.final_norm(tokens[:, REGISTERS:], shift, scale))
        grid = output.view(batch, rows, columns, config.patch_size, config.patch_size, -1)
        return grid.permute(0, 5, 1, 3, 2, 4).reshape(latents.shape)

"""The layers of a folding model in plain PyTorch, as model authors write them."""

from __future__ import annotations

import torch
from torch import Tensor, nn

HEAD_WIDTH = 32


def _mask_bias(mask: Tensor) -> Tensor:
    return (mask - 1) * 1e9


class TriangleMultiplication(nn.Module):
    def __init__(self, width: int, is_outgoing: bool = True) -> None:
        super().__init__()
        self.is_outgoing = is_outgoing
        self.norm_in, self.norm_out = nn.LayerNorm(width), nn.LayerNorm(width)
        self.sides, self.side_gates = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        self.out, self.gate = (nn.Linear(width, width, bias=False) for _ in range(2))

    def forward(self, z: Tensor, pair_mask: Tensor) -> Tensor:
        z = self.norm_in(z)
        a, b = (self.sides(z) * self.side_gates(z).sigmoid() * pair_mask[..., None]).chunk(2, -1)
        product = torch.einsum("bikc,bjkc->bijc" if self.is_outgoing else "bkic,bkjc->bijc", a, b)
        return self.out(self.norm_out(product)) * self.gate(z).sigmoid()


class GatedAttention(nn.Module):
    """Attention over the last dim but one, with a bias from the pair tensor."""

    def __init__(self, width: int, pair_width: int) -> None:
        super().__init__()
        self.heads = width // HEAD_WIDTH
        self.norm, self.bias = nn.LayerNorm(width), nn.Linear(pair_width, self.heads, bias=False)
        self.q, self.k, self.v, self.gate, self.out = (nn.Linear(width, width, bias=False) for _ in range(5))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
        logits = (q * HEAD_WIDTH**-0.5) @ k.transpose(-1, -2)
        logits += _mask_bias(mask)
        logits += bias
        return logits.softmax(-1) @ v

    def update(self, x: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
        q, k, v = (each(x).unflatten(-1, (self.heads, -1)).transpose(-2, -3) for each in (self.q, self.k, self.v))
        attended = self.attend(q, k, v, bias, mask[..., None, None, :])
        return self.out(attended.transpose(-2, -3).flatten(-2) * self.gate(x).sigmoid())


class TriangleAttention(GatedAttention):
    def __init__(self, width: int) -> None:
        super().__init__(width, width)

    def forward(self, z: Tensor, pair_mask: Tensor) -> Tensor:
        z = self.norm(z)
        return self.update(z, self.bias(z).permute(0, 3, 1, 2)[:, None], pair_mask)


class PairBiasAttention(GatedAttention):
    def __init__(self, width: int) -> None:
        super().__init__(3 * width, width)
        self.pair_norm = nn.LayerNorm(width)

    def forward(self, s: Tensor, z: Tensor, mask: Tensor) -> Tensor:
        return self.update(self.norm(s), self.bias(self.pair_norm(z)).permute(0, 3, 1, 2), mask)


class OuterProductMean(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.out = nn.LayerNorm(width // 2), nn.Linear((width // 4) ** 2, width)
        self.a, self.b = (nn.Linear(width // 2, width // 4, bias=False) for _ in range(2))

    def forward(self, m: Tensor, msa_mask: Tensor) -> Tensor:
        m = self.norm(m) * msa_mask[..., None]
        outer = torch.einsum("bsic,bsjd->bijcd", self.a(m), self.b(m)).flatten(-2)
        return self.out(outer / torch.einsum("bsi,bsj->bij", msa_mask, msa_mask).clamp(min=1)[..., None])


class PairWeightedAveraging(nn.Module):
    def __init__(self, width: int, heads: int = 8) -> None:
        super().__init__()
        self.norm, self.logits = nn.LayerNorm(width), nn.Linear(width, heads, bias=False)
        self.v, self.out = (nn.Linear(width // 2, width // 2, bias=False) for _ in range(2))

    def forward(self, m: Tensor, z: Tensor, pair_mask: Tensor) -> Tensor:
        weights = (self.logits(self.norm(z)).permute(0, 3, 1, 2) + _mask_bias(pair_mask)[:, None]).softmax(-1)
        v = self.v(m).unflatten(-1, (weights.shape[1], -1))
        return self.out(torch.einsum("bhij,bsjhd->bsihd", weights, v).flatten(-2))


def _transition(width: int) -> nn.Module:
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width))


class Pairformer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.outgoing, self.incoming = TriangleMultiplication(width), TriangleMultiplication(width, False)
        self.starting, self.ending = TriangleAttention(width), TriangleAttention(width)
        self.attention = PairBiasAttention(width)
        self.pair_transition, self.single_transition = _transition(width), _transition(3 * width)

    def forward(self, s: Tensor, z: Tensor, mask: Tensor, pair_mask: Tensor) -> tuple[Tensor, Tensor]:
        z = z + self.outgoing(z, pair_mask)
        z = z + self.incoming(z, pair_mask)
        z = z + self.starting(z, pair_mask)
        z = z + self.ending(z.transpose(1, 2), pair_mask.transpose(1, 2)).transpose(1, 2)
        z = z + self.pair_transition(z)
        s = s + self.attention(s, z, mask)
        return s + self.single_transition(s), z


def convolution_block(width: int) -> nn.Module:
    channels = width // 2
    convolutions = [nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2)]
    return nn.Sequential(convolutions[0], nn.GroupNorm(8, channels), nn.SiLU(), convolutions[1])

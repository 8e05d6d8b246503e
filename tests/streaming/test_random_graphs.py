"""Random programs of lazy ops, with writes, hooks and reads between the steps, against plain PyTorch on random cuts."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from shardtensor.testing import Sharded, assert_matches_serial
from tests.streaming.sizes import tiny_blocks

LENGTH, WIDTH = 7, 4
TRIANGLES = ("bikd,bjkd->bijd", "bkid,bkjd->bijd")


def in_chunks(draw, function, x):
    dim, rows = draw.choice((1, 2)), draw.randint(1, 4)
    return torch.cat([function(x.narrow(dim, i, min(rows, LENGTH - i))) for i in range(0, LENGTH, rows)], dim)


def triangle_in_chunks(draw, x, y, w):
    rows = draw.randint(1, 4)
    return torch.cat([torch.einsum(TRIANGLES[0], x[:, i : i + rows], y) for i in range(0, LENGTH, rows)], 1) / LENGTH


def attention(draw, x, y, w):
    q, k, v = (F.linear(x, each).unflatten(-1, (2, 2)).transpose(2, 3) for each in (w, w.T, w.flip(0)))
    q /= 2
    logits = q @ k.mT
    for step in draw.sample(range(4), draw.randint(0, 3)):
        if step == 0:
            logits += y[..., :2].movedim(-1, 1)[:, None]
        elif step == 1:
            logits = logits.masked_fill((y[..., 0] > 0.9)[:, :, None, None], -1e9)
        else:
            logits = logits * 0.5 if step == 2 else 2 * logits.tanh()
    weights = logits.softmax(-1)
    if weights.requires_grad and draw.random() < 0.3:
        weights.register_hook(draw.choice((lambda grad: grad.mT, lambda grad: 2 * grad, lambda grad: None)))
    result = (weights @ v).transpose(2, 3).flatten(-2)
    return result + weights.mean((2, 3))[..., None] if draw.random() < 0.3 else result


def pair_bias(draw, x, y, w):
    q = x.mean(2).unflatten(-1, (2, 2))
    weights = (torch.einsum("bihd,bjhd->bhij", q, q.cos()) / 2 + y[..., :2].movedim(-1, 1)).softmax(-1)
    return x * torch.einsum("bhij,bjhd->bihd", weights, q.sin()).flatten(-2)[:, None]


def outer_product(draw, x, y, w):
    outer = torch.einsum("bsic,bsjd->bijcd", x[:, :2], y[:, :2]).flatten(-2)
    return F.linear(outer / 3, w.repeat(1, WIDTH)).tanh()


def written_through_views(draw, x, y, w):
    result = x * 2
    view = draw.choice((lambda t: t[:, 2:5], lambda t: t.transpose(1, 2)[..., 1:3], lambda t: t.flatten(1, 2)[:, 9:30]))
    draw.choice((torch.Tensor.add_, torch.Tensor.copy_))(view(result), view(y + 1))
    return result


def gated(draw, x, y, w):
    gate, value = F.linear(x, torch.cat([w, w.T]), w.flatten()[: 2 * WIDTH]).chunk(2, -1)
    return value * gate.sigmoid()


STEPS = [
    lambda draw, x, y, w: x + y,
    lambda draw, x, y, w: x * y.sigmoid(),
    lambda draw, x, y, w: x + y.transpose(1, 2),
    lambda draw, x, y, w: x.transpose(1, 2).contiguous(),
    lambda draw, x, y, w: F.layer_norm(x, (WIDTH,), w[0], w[1]),
    lambda draw, x, y, w: x * (x.pow(2).mean(-1, keepdim=True) + 1).rsqrt(),
    lambda draw, x, y, w: F.linear(x.reshape(-1, WIDTH), w).view(x.shape).tanh(),
    lambda draw, x, y, w: torch.cat([x[..., :1], y[..., 1:]], -1).softmax(-1),
    lambda draw, x, y, w: x - y.mean(draw.choice((1, 2, 3)), keepdim=True),
    lambda draw, x, y, w: x + F.embedding((y[..., 0] > 0.1).long(), w),
    lambda draw, x, y, w: x + torch.zeros_like(x).scatter_(-1, (y[..., :1] > 0.1).long(), 1.0),
    lambda draw, x, y, w: x.sum(2)[:, :, None].sin() * y.sum(1)[:, None].cos(),
    lambda draw, x, y, w: torch.einsum(draw.choice(TRIANGLES), x, y) / LENGTH,
    lambda draw, x, y, w: in_chunks(draw, lambda rows: rows + F.linear(F.layer_norm(rows, (WIDTH,)), w), x),
    lambda draw, x, y, w: checkpoint(partial(gated, None), x, y, w, use_reentrant=False),
    *(triangle_in_chunks, attention, attention, pair_bias, outer_product, written_through_views, gated),
]

WRITES = [
    lambda x, y, w: x.mul_(0.5),
    lambda x, y, w: x.add_(y.sin()),
    lambda x, y, w: x[:, 1:4].copy_(y[:, 3:6].cos()),
    lambda x, y, w: x[..., 0].zero_(),
    lambda x, y, w: w.mul_(-0.9),
    lambda x, y, w: w.data.add_(0.1),
    lambda x, y, w: (x.to_local() if hasattr(x, "to_local") else x).mul_(0.75),
]


def program(seed, mode, first, second, weight):
    draw, is_training = random.Random(seed), mode == "enable_grad"
    with getattr(torch, mode)():
        values, weight, watched = [first.clone(), second.clone()], weight / 2, []
        for _ in range(draw.randint(4, 9)):
            values.append(draw.choice(STEPS)(draw, draw.choice(values[-2:]), draw.choice(values), weight))
            event, value = draw.randrange(6), draw.choice(values)
            if event == 0:
                value.flip(1)  # An op that reads all of it.
            elif event == 1 and len(values) > 2:
                values.pop(draw.randrange(len(values) - 1))
            elif event == 2 and is_training:
                value.register_hook(lambda grad: grad * 1.5)
            elif event == 3 and is_training:
                watched.append(value)
            elif not is_training:
                draw.choice(WRITES)(value, draw.choice(values), weight)
        if not watched:
            return values[-2:]
        loss = sum(value.sin().sum() for value in values)
        return *values[-2:], *torch.autograd.grad(loss, watched, create_graph=seed % 3 == 0, retain_graph=True)


def random_cuts(draw, shape):
    def lengths(side):
        bounds = [0, *sorted(draw.randint(0, LENGTH) for _ in range(side - 1)), LENGTH]
        return [bounds[i + 1] - bounds[i] for i in range(side)]

    return [(1 + axis, lengths(side)) for axis, side in enumerate(shape)]


def run_programs(mode, seeds, mesh):
    for seed in seeds:
        draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        *pairs, weight = (
            torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
            for shape in [(1 + seed % 2, LENGTH, LENGTH, WIDTH)] * 2 + [(WIDTH, WIDTH)]
        )
        cuts = random_cuts(draw, mesh.shape)
        sharded = Sharded(pairs[0], *cuts), Sharded(pairs[1], *draw.choice((cuts, random_cuts(draw, mesh.shape))))
        with tiny_blocks(block=draw.choice((1024, 4096))):
            try:
                assert_matches_serial(
                    mesh, partial(program, seed, mode), *sharded, weight, backward=mode == "enable_grad"
                )
            except Exception as error:
                error.add_note(f"The seed is {seed}.")
                raise


@pytest.mark.parametrize("shape", [(1,), (3,), (2, 2)], ids=str)
@pytest.mark.parametrize("mode", ["enable_grad", "no_grad", "inference_mode"])
@pytest.mark.parametrize("count", [6, pytest.param(150, marks=pytest.mark.sweep)])
def test_random_programs_match_serial(ranks, shape, mode, count):
    first = random.randrange(2**20)
    for start in range(first, first + count, 10):
        ranks.run(partial(run_programs, mode, range(start, min(start + 10, first + count))), shape)

"""Hooks, forward mode and ``torch.func`` give what they give on plain tensors."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

import shardtensor as st
from tests.samples import line, pair, randn, scattered


def triangle(a, b):
    return torch.einsum("bikd,bjkd->bijd", a, b)


def test_a_hook_on_a_slice_changes_the_gradient(ranks):
    def function(a, b):
        rows = a.requires_grad_()[:, :4]
        rows.register_hook(lambda grad: 2 * grad)
        triangle(rows, b).sin().sum().backward()
        return a.grad

    ranks.assert_matches_serial(function, pair(), pair(), backward=False)


def test_an_unused_chunk_adds_nothing_and_chunks_can_go_backward_one_by_one(ranks):
    def function(a, b):
        a[:, 6:] = torch.nan
        b.requires_grad_()
        chunks = [triangle(a[:, start : start + 3], b) for start in (0, 3, 6)]
        for chunk in chunks[:2]:
            chunk.sin().sum().backward()
        return b.grad

    ranks.assert_matches_serial(function, pair(), pair(), backward=False)


def test_fused_values_have_gradients_of_their_own(ranks):
    def function(q, k):
        logits = q.requires_grad_() @ k.mT
        weights = logits.softmax(-1)
        out = weights @ k
        weights.retain_grad()
        loss = out.square().sum() + weights.square().sum()
        [of_logits] = torch.autograd.grad(loss, logits, retain_graph=True)
        loss.backward()
        return of_logits, weights.grad, q.grad

    ranks.assert_matches_serial(function, *(line(randn(1, 13, 3), 1, 9, 0, 4) for _ in "qk"), backward=False)


@pytest.mark.parametrize("place", ["parameter", "accumulated", "activation", "module", "node"])
def test_any_hook_sees_the_finished_gradient_of_a_later_layer(ranks, place):
    def function(x):
        model, seen = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 2)).double(), []

        def look(*_):
            seen.append(model[2].weight.grad.clone())

        if place == "module":
            model[1].register_full_backward_hook(look)
        hidden = model[0](x)
        weight = model[0].weight
        hooks = {"parameter": weight.register_hook, "accumulated": weight.register_post_accumulate_grad_hook}
        hooks |= {"activation": hidden.register_hook, "node": hidden.grad_fn.register_hook, "module": id}
        hooks[place](look)
        model[1:](hidden).square().mean().backward()
        assert "grad" not in vars(torch.Tensor)
        return seen, [parameter.grad for parameter in model.parameters()]

    ranks.assert_matches_serial(function, line(randn(7, 3), 0, 5, 0, 2), backward=False)


def test_a_parameters_hook_may_read_gradients_on_one_rank_alone(ranks):
    def body(mesh):
        model, seen = st.prepare(nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4)), mesh), []
        model[0].weight.register_hook(lambda _: None if dist.get_rank() else seen.append(model[1].bias.grad.clone()))
        model(scattered(mesh, 5, 3, dims=(0,))).sum().backward()
        return [each.tolist() for each in seen]

    assert ranks.run(body, (2,)) == [[[5.0] * 4], []]


def attention(z):
    with sdpa_kernel(SDPBackend.MATH):  # Torch's fused kernels have no forward mode.
        return F.scaled_dot_product_attention(z, z.cos(), z)


def converted(z):
    if isinstance(z, st.ShardTensor):
        return st.ShardTensor.from_local(z.to_local(), z.device_mesh, z.placements).redistribute().full_tensor()
    return z


FUNCTIONS = {
    "triangle": lambda z: torch.cat([z, triangle(z, z.sin())], -1),
    "linear": lambda z: F.layer_norm(F.linear(z, torch.arange(12.0).double().view(4, 3).cos()), (4,)),
    "softmax": lambda z: (z @ z.mT).softmax(-1) @ z,
    "attention": attention,
    "reductions": lambda z: z.logsumexp(1) * z.mean((1, 2))[:, None],
    "padding": lambda z: F.pad(z.movedim(3, 1), (1, 2, 1, 0), "circular"),
}


@pytest.mark.parametrize("name", [*FUNCTIONS, "converted"])
def test_forward_mode(ranks, name):
    def function(z):
        with forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual(FUNCTIONS.get(name, converted)(forward_ad.make_dual(z, z.cos()))))

    ranks.assert_matches_serial(function, pair(), backward=False)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_func_transforms_of_a_sharded_input(ranks, name):
    def function(z):
        inner = FUNCTIONS[name]
        return torch.func.grad(lambda z: inner(z).sin().sum())(z), torch.func.jvp(inner, (z,), (z.cos(),))

    ranks.assert_matches_serial(function, pair(), backward=False)


def test_func_transforms_of_weights(ranks):
    def function(x, weights):
        def loss(weight):
            return (F.linear(x, weight).tanh() * st.materialize(x).mean() + (x @ x.mT) @ x).square().sum()

        layer = nn.Linear(3, 3).double()
        by_name = torch.func.grad(lambda named: torch.func.functional_call(layer, named, x).sin().sum())
        return (
            by_name({name: parameter.detach() for name, parameter in layer.named_parameters()}),
            torch.func.vmap(torch.func.grad(loss))(weights),
            torch.func.jvp(loss, (weights[0],), (weights[1],)),
            torch.func.hessian(loss)(weights[0]),
        )

    ranks.assert_matches_serial(function, line(randn(7, 3), 0, 5, 0, 2), randn(2, 3, 3), backward=False)

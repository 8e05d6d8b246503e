import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardtensor as st
from tests.meter import meter
from tests.samples import assert_works, autocast, collectives, line, pair, randn, scattered


def triangle(z, weight):
    a = F.linear(z, weight).tanh()
    return torch.cat([torch.einsum("bikd,bjkd->bijd", a[:, i : i + 3], z) for i in range(0, 7, 3)], 1).softmax(2)


def test_prepare_makes_weights_equal_and_changes_no_class(ranks):
    def body(mesh):
        torch.manual_seed(dist.get_rank())
        module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        module[1].running_mean.normal_()
        assert st.prepare(st.prepare(module, mesh), mesh) is module
        assert type(module) is nn.Sequential and type(module[0].weight) is nn.Parameter
        with pytest.raises(st.ShardingError, match="weight"):
            st.sync_module_over_mesh(nn.Linear(3, 3 + dist.get_rank()), mesh)
        assert_works(mesh)
        return module.state_dict()

    first, *others = ranks.run(body, (2, 2))
    assert_close(others, [first] * 3, rtol=0, atol=0)


def test_a_parameter_used_in_a_loop_is_reduced_once_before_the_users_hook(ranks):
    def body(mesh):
        layer, seen = nn.Linear(4, 4), []
        layer.weight.register_hook(lambda grad: seen.append(type(grad)))
        z = scattered(mesh, 1, 12, 12, 4)
        loss = torch.cat([st.prepare(layer, mesh)(z[:, i : i + 2]) for i in range(0, 12, 2)], 1).square().sum()
        with collectives() as sent:
            loss.backward()
        assert len(sent) == 2 and seen == [torch.Tensor]
        return layer.weight.grad

    first, *others = ranks.run(body, (2, 2))
    assert_close(others, [first] * 3, rtol=0, atol=0)


def test_plain_tensors_upstream_get_plain_gradients_that_share_no_memory(ranks):
    def body(mesh):
        a, b = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
        scale = a.cumsum(0)
        x = line(torch.ones(5, 3), 0, 4, 1).on(mesh)
        for _ in range(2):
            (x * scale + x.sum(0) + a + b).sum().backward(retain_graph=True)
        assert type(a.grad) is torch.Tensor
        assert (a.grad.tolist(), b.grad.tolist()) == ([40, 30, 20], [10, 10, 10])

    ranks.run(body, (2,))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(ranks, reentrant):
    ranks.assert_matches_serial(
        lambda *args: checkpoint(triangle, *args, use_reentrant=reentrant), pair(), randn(3, 3), strict=True
    )


@pytest.mark.parametrize("slice_inside", [False, True])
def test_checkpointing_each_turn_of_a_loop(ranks, slice_inside):
    def turns(a, b):
        def turn(rows, start):
            return torch.einsum("bikd,bjkd->bijd", rows[:, start : start + 3] if slice_inside else rows, b).sin()

        blocks = (checkpoint(turn, a if slice_inside else a[:, i : i + 3], i, use_reentrant=False) for i in (0, 3, 6))
        return torch.cat(list(blocks), 1)

    ranks.assert_matches_serial(turns, pair(), pair())


VIEWS = {
    "slice": lambda x: x[..., 1:],
    "chunk": lambda x: x.chunk(2, -1)[1],
    "real part": lambda x: torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))))[..., :1, 0],
}


@pytest.mark.parametrize("of_plain", [False, True])
@pytest.mark.parametrize("name", VIEWS)
def test_comparing_a_view_whose_base_has_changed_keeps_its_gradient(ranks, name, of_plain):
    def compare(z, plain):
        base, masks = (plain if of_plain else z).clone(), []
        view = VIEWS[name](base)
        for _ in range(2):  # The second turn takes the shortcut.
            base.mul_(1.5)
            masks.append(view > z[..., :1])
        return *masks, (base if name == "chunk" else view) * z[..., :1]

    ranks.assert_matches_serial(compare, pair(width=4), randn(4))


def test_second_derivatives(ranks):
    def penalty(z, weight):
        grads = torch.autograd.grad(
            triangle(F.layer_norm(z, (3,)), weight).square().sum(), (z, weight), create_graph=True
        )
        return [grad.square().sum() for grad in grads]

    ranks.assert_matches_serial(penalty, pair(), randn(3, 3))


def test_a_users_autograd_function(ranks):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x * weight

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            return grad * weight, (grad * x).sum((0, 1, 2))

    ranks.assert_matches_serial(lambda z, weight: Scale.apply(z, weight.exp()), pair(), randn(3), stays_sharded=True)


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_modes_without_gradients(ranks, mode):
    def run(z, weight):
        with getattr(torch, mode)():
            result = triangle(F.layer_norm(z[..., :], (3,)), weight).reshape(2, -1, 3)
            result[:, 5:20] += 1
            return result.flatten(1).chunk(2, 1)

    ranks.assert_matches_serial(run, pair(), randn(3, 3), backward=False, stays_sharded=True, strict=True)


def test_autocast_reaches_rerouted_ops(ranks):
    def run(z, weight):
        with autocast(dtype=torch.bfloat16):
            z, weight = z.float(), weight.float()
            return (
                triangle(z, weight),
                z @ weight,
                F.scaled_dot_product_attention(z, z, z),
                torch.einsum("bijc,c->bijc", z, weight[0]),
            )

    ranks.assert_matches_serial(run, pair(), randn(3, 3), rtol=0.05, atol=0.2)


def test_the_gradient_of_a_mean_is_never_whole(ranks):
    def body(mesh):
        z = scattered(mesh, 1, 64, 64, 32).requires_grad_()
        with meter() as reading:
            (
                z.mean()
                + z[:, 3].sum()
                + F.linear(z[:, 1:], torch.eye(32)).sum()
                + z[..., 0].sum()
                + z.sum(2).square().sum()
            ).backward()
        assert z.grad.spec == z.spec
        return reading.largest / z.nbytes

    assert max(ranks.run(body, (2, 2))) <= 0.26


def test_a_weight_that_only_a_custom_function_sees_takes_the_right_step_without_prepare(ranks):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x * weight.exp()

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            return None, (grad * x * weight.exp()).sum(0)

    def trained(x):
        weight = nn.Parameter(torch.zeros(3, dtype=x.dtype))
        optimiser = torch.optim.SGD([weight], lr=0.01, momentum=0.9)
        for _ in range(2):
            Scale.apply(x, weight).square().sum().backward()
            optimiser.step()
        return weight.detach()

    x = line(randn(7, 3), 0, 4, 0, 3)
    ranks.run(lambda mesh: assert_close(trained(x.on(mesh)), trained(x.whole)), (3,))

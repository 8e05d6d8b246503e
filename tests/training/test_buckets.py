"""Gradients that no wrapper reduces."""

import gc
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardtensor as st
from shardtensor._training import buckets
from tests.samples import collectives, pair

PAIR = pair()


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(3, 3), nn.LayerNorm(3)))).double()


def gradients(loss_of, z, passes=1):
    model = layers()
    for _ in range(passes):
        loss_of(model, z).backward()
    return [parameter.grad for parameter in model.parameters()]


def plain_loss(model, z):
    return model(z).sin().sum()


def dressed_loss(model, z):
    """The weights are cast, transposed and joined before they meet the sample."""
    weight = torch.cat([model[0].weight, model[2].weight]).float().t()
    return (z.float() @ weight + torch.cat([model[0].bias, model[2].bias]).view(1, 6)).sin().sum()


def sliced_loss(model, z):
    """Parts of weights, and one that is expanded to the sample's shape."""
    first, second, third = model[0].weight.chunk(3)
    z = (z * first + second).sin() * third + model[2].weight[1] + model[4].weight[:1]
    return (z * model[0].bias.expand(z.shape)).sin().sum()


@pytest.mark.parametrize("loss_of", [plain_loss, dressed_loss, sliced_loss])
def test_a_models_gradients_take_one_collective_and_are_equal_to_the_bit(ranks, loss_of):
    def body(mesh):
        model = layers()
        loss = loss_of(model, PAIR.on(mesh))
        with collectives() as sent:
            loss.backward()
        assert len(sent) == 1
        return [parameter.grad for parameter in model.parameters()]

    first, *others = ranks.run(body, (2, 3))
    assert_close(others, [first] * 5, rtol=0, atol=0)
    assert_close(first, gradients(loss_of, PAIR.whole), rtol=1e-5, atol=1e-5)


def test_buckets_leave_while_backward_goes_on_and_add_to_earlier_gradients(ranks):
    def body(mesh):
        before_the_first_layer = []

        def loss_of(model, z):
            (hidden := model[0](z)).register_hook(lambda _: before_the_first_layer.append(len(sent)))
            loss = checkpoint(model[1:4], hidden, use_reentrant=True).sum() + model[2:](hidden).sin().sum()
            sent.clear()
            return loss

        with mock.patch.object(buckets, "BUCKET_BYTES", 100), collectives() as sent:
            actual = gradients(loss_of, PAIR.on(mesh), passes=2)
        assert min(before_the_first_layer) >= 3
        assert_close(actual, gradients(loss_of, PAIR.whole, passes=2))

    ranks.run(body, (2, 3))


def test_whatever_watches_a_gradient_sees_it_finished(ranks):
    def run(z):
        model, seen = layers(), {}
        model[0].weight.register_post_accumulate_grad_hook(lambda weight: seen.update(leaf=weight.grad.clone()))
        node = torch.autograd.graph.get_gradient_edge(model[2].weight).node
        node.register_hook(lambda *_: seen.update(node=model[2].weight.grad.clone()))
        hooked, retained, asked = (model[place].weight.t() for place in (4, 6, 6))
        loss = (model(z) @ hooked @ retained @ asked).sin().sum()
        hooked.register_hook(lambda grad: seen.update(hook=grad))
        retained.retain_grad()
        for name, tensor in {"asked": asked, "asked leaf": model[6].weight}.items():
            [seen[name]] = torch.autograd.grad(loss, tensor, retain_graph=True)
        assert all(parameter.grad is None for parameter in model.parameters())
        loss.backward()
        seen["retained"] = retained.grad
        assert {name: type(grad) for name, grad in seen.items()} == dict.fromkeys(seen, torch.Tensor)
        return seen

    ranks.run(lambda mesh: assert_close(run(PAIR.on(mesh)), run(PAIR.whole)), (2, 3))


def test_a_backward_that_fails_leaves_nothing_for_the_next(ranks):
    def body(mesh):
        model, z = st.prepare(layers(), mesh), PAIR.on(mesh)
        (hidden := model[0](z)).register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model[1:](hidden).sum().backward()
        model.zero_grad()
        plain_loss(model, z).backward()
        assert_close([parameter.grad for parameter in model.parameters()], gradients(plain_loss, PAIR.whole))
        gc.collect()
        assert not buckets._running

    ranks.run(body, (2, 3))

"""``offload``. The meta device shows where tensors go, and clones on the CPU stand in for a device that has values."""

import copy
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardtensor as st
from shardtensor._training import offload as _offload
from tests.samples import scattered


@contextmanager
def cloning():
    """Weak references to the copies that were made."""
    made = []

    def transfer(tensor, device):
        if any(tensor is earlier() for earlier in made):
            return tensor
        made.append(weakref.ref(clone := tensor.clone()))
        return clone

    with mock.patch.object(_offload, "_transfer", transfer):
        yield made


def devices(module):
    return {tensor.device.type for tensor in (*module.parameters(), *module.buffers())}


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.second.weight = self.first.weight
        self.register_buffer("scale", torch.tensor(2.0).expand(3))
        self.watcher = None

    def forward(self, x, depth=0):
        x = self(x, depth - 1) if depth else x
        assert self.first.weight is self.second.weight
        if self.watcher:
            self.watcher(self)
        return checkpoint(self.second, self.first(x).tanh(), use_reentrant=False) * self.scale


def test_weights_are_on_the_device_only_during_a_call():
    model, seen = Tied(), []
    before = list(model.parameters())
    model.watcher = lambda module: seen.append(devices(module))
    assert st.offload(st.offload(model, "cpu"), "meta") is model
    st.offload(model.first, "meta")
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert model(torch.ones(2, 3), depth=1).is_meta
        assert devices(model) == {"cpu"}
    assert seen == [{"meta"}] * 6
    assert type(model) is Tied and all(a is b for a, b in zip(before, model.parameters(), strict=True))


def test_a_submodule_or_a_copy_can_be_called_on_its_own():
    model = st.offload(Tied(), "meta")
    assert model.second(torch.ones(3, device="meta")).is_meta
    twin = copy.deepcopy(model)
    twin.watcher = lambda _: seen.append((devices(twin), devices(model)))
    seen = []
    twin(x=torch.ones(3))
    assert seen == [({"meta"}, {"cpu"})]


def test_weights_go_home_after_an_error_and_after_an_interrupt():
    model = st.offload(Tied(), "meta")
    model.watcher = mock.Mock(side_effect=[ValueError, KeyboardInterrupt])
    with pytest.raises(ValueError):
        model(torch.ones(3), depth=2)
    assert devices(model) == {"cpu"}
    with pytest.raises(KeyboardInterrupt):
        model(torch.ones(3))
    assert devices(st.offload(model, "meta")) == {"cpu"}


def test_each_tensor_is_copied_once_a_call_and_then_freed():
    model = st.offload(Tied(), "cpu")
    with cloning() as made, torch.no_grad():
        model(torch.ones(3))
    assert len(made) == 5  # the tied weight, two biases, the buffer and the input
    assert not any(reference() is not None for reference in made)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        return x * self.calls


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_what_a_call_writes_is_kept(mode):
    serial = nn.Sequential(nn.Embedding(4, 3, max_norm=0.1), nn.BatchNorm1d(3), Counter())
    model, tokens = st.offload(copy.deepcopy(serial), "cpu"), torch.tensor([0, 2, 3])
    with cloning(), mode():
        for _ in range(2):
            torch.testing.assert_close(model(tokens), serial(tokens))
    torch.testing.assert_close(model.state_dict(), serial.state_dict())


def test_weights_that_were_never_loaded_are_refused():
    with pytest.raises(ValueError, match="meta device"):
        st.offload(nn.Linear(2, 2, device="meta"), "cpu")


@pytest.mark.parametrize("prepare_first", [False, True])
def test_sharded_inputs_give_the_gradients_of_one_process(ranks, prepare_first):
    def check(mesh):
        torch.manual_seed(0)
        serial = Tied()
        model, x = copy.deepcopy(serial), scattered(mesh, 1, 7, 7, 3)
        steps = [lambda: st.offload(model, "cpu"), lambda: st.prepare(model, mesh)]
        for step in reversed(steps) if prepare_first else steps:
            step()
        with cloning() as made, st.domain_parallel(mesh):
            model(x).square().sum().backward()
        assert len(made) == 6  # four for the call, and two when the checkpoint recomputes
        serial(x.full_tensor()).square().sum().backward()
        for ours, theirs in zip(model.parameters(), serial.parameters(), strict=True):
            assert type(ours.grad) is torch.Tensor
            torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-4)

    ranks.run(check, (2, 2))

"""``prepare`` makes the ranks' weights equal, and sends only what is not."""

import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import shardtensor as st
from tests.meter import meter
from tests.samples import collectives


def layers(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 8))


def test_only_the_tensor_that_differs_is_sent_and_only_to_the_rank_that_lacks_it(ranks):
    def body(mesh):
        module = layers(0)
        with collectives() as when_equal:
            st.prepare(module, mesh)
        if dist.get_rank() == 2:
            module[1].weight.data[[0, 1]] = module[1].weight.data[[1, 0]]  # The sum stays as it was.
        with collectives() as sent:
            st.prepare(module, mesh)
        assert when_equal == []
        assert_close(module.state_dict(), layers(0).state_dict(), rtol=0, atol=0)
        return sum(sent)

    assert ranks.run(body, (2, 2)) == [8 * 512 * 4, 0, 0, 0]


def test_no_rank_holds_a_copy_for_each_of_the_others(ranks):
    def body(mesh):
        module = layers(dist.get_rank())
        with meter() as reading:
            st.sync_module_over_mesh(module, mesh)
        assert_close(module.state_dict(), layers(0).state_dict(), rtol=0, atol=0)
        return reading.peak / module[0].weight.nbytes

    assert max(ranks.run(body, (2, 3))) < 1.1


def test_tensors_of_every_layout_and_type_arrive(ranks):
    def odd_buffers(rank):
        values, module = torch.arange(12.0).view(3, 4) + rank, nn.Module()
        buffers = [values.clone().t(), values.clone()[:, 1], values.clone()[:1, 1], values[0].clone().expand(5, 4)]
        buffers += [values.bfloat16(), values > 3, values.sum(), values[:0], (values * 1j).conj()]
        for number, buffer in enumerate(buffers):
            module.register_buffer(f"buffer{number}", buffer)
        return module

    def body(mesh):
        module = st.sync_module_over_mesh(odd_buffers(dist.get_rank()), mesh)
        assert_close(module.state_dict(), odd_buffers(0).state_dict(), rtol=0, atol=0)

    ranks.run(body, (3,))

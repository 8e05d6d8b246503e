"""A call that is repeated takes a shortcut, which must notice whatever changed in between."""

from unittest import mock

import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import shardtensor as st
from shardtensor._dispatch import ops, registry
from shardtensor._layout import plans
from shardtensor.testing import assert_matches_serial
from tests.samples import autocast, line, randn, scattered


def test_repeated_calls_follow_values_numbers_dtypes_and_strides(ranks):
    def repeat(x, gain):
        results = []
        for scale in (2.0, 3.0, 2, True):
            for each in (x, x.float(), x.mT, x.long()):
                with torch.no_grad():
                    results += [each * scale, torch.add(each, each, alpha=int(scale))]
            results += [x * scale, F.layer_norm(x, (4,), gain, eps=float(scale)), F.layer_norm(x.detach(), (4,))]
        return results, [torch.tensor(result.stride()) for result in results]

    ranks.assert_matches_serial(repeat, line(randn(2, 5, 4), 1, 4, 1), randn(4), stays_sharded=True)


def test_a_repeated_view_needs_no_plan_and_aliases_its_own_base(ranks):
    def views(x):
        return x.mT, x[:, 1:4], x[:, 4], x.view(10, 4), x.detach(), *x.split(3, -1)

    def write_through_views(x):
        bases = [x + index for index in range(len(views(x)))]
        for index, base in enumerate(bases):
            views(base)[index].detach().mul_(2)
        return [views(base) for base in bases]

    x = line(randn(2, 5, 4), 1, 4, 1)

    def body(mesh):
        assert_matches_serial(mesh, write_through_views, x)
        sharded = x.on(mesh)
        sharded.mT.detach().split(3, -2)
        with mock.patch.object(ops, "_run_planned", side_effect=AssertionError("planned again")):
            sharded.mT.detach().split(3, -2)

    ranks.run(body, (2,))


def test_a_shortcut_yields_to_autocast_forward_gradients_and_new_handlers(ranks):
    def body(mesh):
        x, slope = scattered(mesh, 1, 4, 3, dims=(1,)), torch.ones(1)
        for _ in range(2):
            assert torch.prelu(x, slope).dtype == torch.float32
            with autocast(torch.bfloat16):
                assert torch.prelu(x, slope).dtype == torch.bfloat16
            torch.tanh(x)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(torch.tanh(forward_ad.make_dual(x, torch.ones_like(x)))).tangent
        torch.testing.assert_close(tangent.full_tensor(), 1 - x.full_tensor().tanh() ** 2)
        st.ShardTensor.register_function_handler(torch.tanh, lambda *_: "handled")
        try:
            assert torch.tanh(x) == "handled"
        finally:
            del registry.function_handlers[torch.tanh]

    ranks.run(body, (2,))


def test_plans_outlive_samples_of_other_lengths(ranks):
    def body(mesh):
        counts = []
        for length in (5, 6, 7, 6, 5, 7, 5):
            scattered(mesh, 1, length, 3, dims=(1,)).cumsum(1).transpose(1, 2)
            counts.append(len(plans.plans))
        return counts[2] == counts[-1]

    assert all(ranks.run(body, (2,)))

"""Ways to a tensor's memory work on a ShardTensor or are refused with a remedy. None crashes or loses a write."""

import copy
import itertools
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import shardtensor as st
from tests.samples import assert_works, line, pair, randn, scattered

WHOLE = torch.arange(5.0)
X = line(WHOLE, 0, 4, 0, 1)

REFUSED = {
    r"\.data cannot.*full_tensor": [
        lambda x: setattr(torch.zeros(5), "data", x),
        lambda x: setattr(nn.Parameter(torch.zeros(())), "data", x.mean()),
        torch.inference_mode()(lambda x: setattr(torch.zeros(5), "data", x + 1)),
        lambda x: nn.utils.vector_to_parameters(x, [torch.zeros(5)]),
    ],
    "no memory.*to_local.*materialize": [
        lambda x: x.data_ptr(),
        lambda x: x.share_memory_(),
        lambda x: x.storage(),
        lambda x: x.untyped_storage().data_ptr(),
        lambda x: x.untyped_storage().share_memory_(),
        lambda x: x.untyped_storage().copy_(WHOLE.untyped_storage()),
        lambda x: x.untyped_storage().byteswap(x.dtype),
        lambda x: x.untyped_storage().tolist(),
        lambda x: copy.deepcopy(x.untyped_storage()),
        lambda x: safetensors.torch.save({"x": x}),
    ],
}


def test_memory_is_refused_with_a_remedy(ranks):
    def body(mesh):
        for remedy, calls in REFUSED.items():
            for call in calls:
                with pytest.raises(st.ShardingError, match=f"(?s){remedy}"):
                    call(X.on(mesh))
        assert_works(mesh)

    ranks.run(body, (3,))


def test_what_needs_no_memory_still_works(ranks):
    def body(mesh):
        x, plain = X.on(mesh), torch.zeros(2)
        assert x.untyped_storage().nbytes() == 20
        assert not hasattr(x, "__cuda_array_interface__")
        with st.domain_parallel(mesh):
            plain.data, x.data = torch.ones(3), x * 2
            assert nn.Linear(2, 2).double().weight.dtype == torch.float64
        assert plain.tolist() == [1, 1, 1] and x.tolist() == [0, 2, 4, 6, 8]
        assert safetensors.torch.load(safetensors.torch.save(st.materialize({"x": x})))["x"].tolist() == x.tolist()

    ranks.run(body, (3,))


def test_apply_visits_every_element_in_order(ranks):
    def numbered(z):
        numbers = itertools.count()
        z[:, 1:].apply_(lambda value: value + next(numbers))
        return z

    ranks.assert_matches_serial(numbered, pair(), backward=False)


@pytest.mark.cpu
def test_a_write_through_numpy_fails_and_a_copy_takes_it(ranks):
    def body(mesh):
        x = X.on(mesh)
        for array in (x.numpy(), x.numpy(force=True), np.asarray(x), x.sum().numpy()):
            with pytest.raises(ValueError, match="read-only"):
                array[...] = 1
        for array in (np.array(x), np.asarray(x, np.float64), st.materialize(x).numpy()):
            array += 1
            assert array.tolist() == [1, 2, 3, 4, 5]
        assert x.tolist() == WHOLE.tolist()

    ranks.run(body, (3,))


@pytest.mark.cpu
def test_numpy_does_not_gather_a_large_tensor_unseen(ranks):
    def body(mesh):
        z = scattered(mesh, 1, 512, 512)
        with st.domain_parallel(mesh, strict=True), pytest.raises(st.ShardingError, match="would gather"):
            np.einsum("bij->b", z)

    ranks.run(body, (2,))


def test_opt_einsum_contracts_with_torch(ranks):
    def contract(z, first, second):
        import opt_einsum

        expression = opt_einsum.contract_expression("bijc,cd->bijd", z.shape, first.shape)
        return opt_einsum.contract("bijc,cd,de->beij", z, first, second), expression(z, first)

    ranks.assert_matches_serial(contract, pair(), randn(3, 2), randn(2, 4), strict=True, stays_sharded=True)


@pytest.mark.cpu
def test_record_stream_reaches_the_shard(ranks):
    def body(mesh):
        x, recorded = X.on(mesh), mock.Mock(return_value=None)
        with torch.library._scoped_library("aten", "IMPL") as library:  # Only accelerators have a kernel.
            library.impl("record_stream", lambda tensor, stream: recorded(tensor.tolist()), "CPU")
            with st.domain_parallel(mesh, strict=True):
                x.record_stream(torch.Stream(device="cpu"))
        assert_close(recorded.call_args.args[0], x.to_local().tolist())

    ranks.run(body, (3,))

"""The unmodified stacks of Protenix."""

import os

import pytest
import torch

import shardtensor as st
from tests.models.stacks import PAIR, SINGLE, assert_stack_matches, randomised, trunk_inputs
from tests.samples import collectives, scattered


def modules():
    os.environ.setdefault("LAYERNORM_TYPE", "torch")  # Otherwise the import compiles a CUDA extension.
    from protenix.model.modules import pairformer

    return pairformer


def pairformer():
    module = modules().PairformerStack(n_blocks=1, n_heads=2, c_z=PAIR, c_s=SINGLE)
    return randomised(module), trunk_inputs(11, 2, s="s", z="z", pair_mask="pair_mask")


def test_training(ranks):
    def build():
        module, inputs = pairformer()
        return module.train(), inputs

    assert_stack_matches(ranks, (2, 2), build)


@pytest.mark.parametrize("shape", [(3,), (2, 2)])
def test_in_place_inference(ranks, shape):
    assert_stack_matches(ranks, shape, pairformer, backward=False, chunk_size=4, inplace_safe=True)


@pytest.mark.parametrize(("shape", "batch"), [((3,), 1), ((2, 3), 2)])
def test_the_flat_buffer_of_a_transition_is_born_tiled(ranks, shape, batch):
    def body(mesh):
        transition = st.prepare(randomised(modules().Transition(PAIR, 2)), mesh)
        z = scattered(mesh, batch, 131, 131, PAIR)
        with torch.no_grad():
            with st.domain_parallel(mesh, strict=True), collectives() as sent:
                out = transition(z)
            torch.testing.assert_close(out.full_tensor(), transition(z.full_tensor()))
        assert out.spec == z.spec and not sent

    ranks.run(body, shape)


@pytest.mark.sweep
@pytest.mark.parametrize("shape", [(3,), (2, 2)])
def test_a_transition_stays_tiled_at_the_length_from_which_it_takes_chunks(ranks, shape):
    def body(mesh):
        transition = st.prepare(randomised(modules().Transition(3, 1)), mesh)
        z = scattered(mesh, 1, 3203, 3203, 3)
        with torch.no_grad():
            with st.domain_parallel(mesh, strict=True), collectives() as sent:
                out = transition(z)
            rows = out[0, ::97].full_tensor()
            torch.testing.assert_close(rows, transition(z[0, ::97].full_tensor()), atol=1e-3, rtol=1e-3)
        assert out.spec == z.spec and not sent

    ranks.run(body, shape)

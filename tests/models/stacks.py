"""Inputs for other libraries' modules, and a comparison of their sharded and unsharded runs."""

import torch
import torch.distributed as dist
from torch.testing import assert_close

import shardtensor as st
from shardtensor._base.trees import map_leaves

SINGLE, PAIR, MSA, DEPTH = 24, 16, 12, 5
#: The token dims of the inputs below, under the names that the libraries give them.
DIMS = {
    **dict.fromkeys(("s", "emb", "mask", "single_mask", "sequence_state"), (1,)),
    **dict.fromkeys(("z", "pair_mask", "pairwise_state"), (1, 2)),
    **dict.fromkeys(("m", "msa_mask"), (2,)),
}


@torch.no_grad()
def randomised(module):
    """The libraries start their output projections at zero, which would hide every update."""
    for name, weight in module.named_parameters():
        if weight.ndim > 1:
            weight.normal_(std=weight.shape[-1] ** -0.5)
        else:
            weight.normal_(mean=1.0 if name.endswith("weight") else 0.0, std=0.2)
    return module.eval()


def trunk_inputs(length, batch=1, **names):
    """Each keyword maps the module's name for an input to one of s, z, m, mask, pair_mask and msa_mask."""
    mask = torch.ones(batch, length)
    mask[0, -1] = 0
    # Not symmetric, so that a transposed mask shows.
    edges = (torch.rand(batch, length, length) > 0.1) | torch.eye(length, dtype=torch.bool)
    msa_mask = (torch.rand(batch, DEPTH, length) > 0.2).float()
    msa_mask[:, 0] = 1
    inputs = {
        "s": torch.randn(batch, length, SINGLE),
        "z": torch.randn(batch, length, length, PAIR),
        "m": torch.randn(batch, DEPTH, length, MSA),
        "mask": mask,
        "pair_mask": mask[:, :, None] * mask[:, None] * edges,
        "msa_mask": msa_mask,
    }
    return {name: inputs[kind] for name, kind in names.items()}


def _step(module, inputs, backward, options):
    torch.manual_seed(1)
    leaves = {key: x.requires_grad_() for key, x in inputs.items() if backward and "mask" not in key}
    with torch.set_grad_enabled(backward):
        outputs = module(**inputs, **options)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        if backward:
            sum(out.sin().mean() for out in outputs).backward()
    grads = {key: x.grad for key, x in [*leaves.items(), *module.named_parameters()] if x.grad is not None}
    return outputs, grads


def assert_similar(actual, expected, tolerance):
    """Each tensor is judged on the scale of its largest element."""

    def compare(path, want):
        got = actual
        for key in path:
            got = got[key]
        if isinstance(want, torch.Tensor):
            atol = tolerance * max(want.float().abs().max().item(), 1e-3)
            assert_close(got, want, rtol=0, atol=atol, msg=lambda text: f"{path}: {text}")

    map_leaves(compare, expected)


def assert_stack_matches(ranks, shape, build, *, backward=True, **options):
    """``build()`` gives a module and its inputs. The last output must stay sharded."""

    def seeded():
        torch.manual_seed(0)
        return build()

    def body(mesh):
        module, inputs = seeded()
        dims = {key: DIMS[key] for key in inputs}
        st.prepare(module, mesh)
        inputs = st.scatter_sample(inputs if dist.get_rank() == 0 else None, 0, mesh, dims)
        with st.domain_parallel(mesh, serial_rng=True):
            outputs, grads = _step(module, inputs, backward, options)
        return outputs[-1].spec.cut_axes, st.materialize((outputs, grads))

    expected = _step(*seeded(), backward, options)
    for axes, actual in ranks.run(body, shape):
        assert len(axes) == len(shape)
        assert_similar(actual, expected, 1e-3)

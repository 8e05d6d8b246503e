"""The backends that need no Triton, the choice among them, and the check that each must pass first."""

import contextlib
import re
import sys
import types
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shard_utils as su
from shard_utils._kernels import attention, attention_libraries, interface, selection
from shardtensor.testing import Sharded, assert_matches_serial
from tests.algorithms import test_fusion as models
from tests.kernels import cases
from tests.meter import meter
from tests.samples import pair, randn


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("limit", [200, 2**15])
@pytest.mark.parametrize("name", cases.FORMS)
def test_the_pytorch_paths_are_right_in_blocks_of_any_size(name, limit, dtype):
    form = cases.FORMS[name](dtype)
    with mock.patch.object(interface, "_CPU_BLOCKS", (limit, limit)):
        cases.assert_right(selection.BACKENDS[form.kernel][-1], form)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("check", [cases.assert_halves_merge, cases.assert_mask_bias_absorbs_logits])
def test_statistics_of_the_pytorch_path(check, dtype):
    check(attention.TORCH, dtype)


@pytest.mark.parametrize(
    "form", [cases.FORMS["padding"](torch.float32), *(cases.attention(torch.float32, batch_dims=n) for n in (0, 3))]
)
def test_torchs_fused_attention(form):
    assert attention_libraries.SDPA.accepts(form)
    cases.assert_right(attention_libraries.SDPA, form)


@pytest.mark.parametrize("spans", [("FTTT", "TFFT"), ("TFTT", "FTFT"), ("TTFTT", "TFTFT")])
def test_cuequivariance_gets_the_shapes_that_it_documents(spans):
    def triangle_attention(q, k, v, bias, mask, scale):
        (batch, rows, heads, queries, _), keys = q.shape, k.shape[3]
        assert bias.shape == (batch, 1, heads, queries, keys) and mask.shape == (batch, rows, 1, 1, keys)
        return torch.where(mask, scale * q @ k.mT + bias, -1e9).softmax(-1) @ v * mask.any(-1, keepdim=True)

    bias, mask = (tuple(letter == "T" for letter in letters) for letters in spans)
    form = cases.attention(torch.bfloat16, [bias], attention.Mask(mask, -1e9, True), [0], len(bias) - 2)
    assert attention_libraries.CUEQUIVARIANCE.accepts(form)
    with mock.patch.dict(
        sys.modules, cuequivariance_torch=types.SimpleNamespace(triangle_attention=triangle_attention)
    ):
        for tensors in form.examples(torch.device("cpu")):
            cases.assert_right(attention_libraries.CUEQUIVARIANCE, form, tensors=tensors)


def _edges():
    return [pair((8, 3), (5, 0, 6), 8, batch=1) for _ in "zb"]


def _unbiased(z, _):
    q = z.float().repeat(1, 1, 2, 1)
    return (q @ q.mT).softmax(-1) @ q


def _masked_and_scaled(z, bias):
    logits = bias[..., :2].movedim(-1, 1)[:, None] + 0.3 * (models.heads(z) @ models.heads(z.cos()).mT) / 2
    return logits.masked_fill(z[:, :, None, None, :, 0] > 0.5, -1e4).softmax(-1) @ models.heads(z)


def _mean_of_outer(z, bias):
    return su.outer_product_mean(z[..., :4], z[..., 4:], bias[0, 0, :3].repeat(1, 2), mask=z[..., 0] > -1)


@pytest.mark.parametrize(
    ("model", "forced", "expected"),
    [
        (models.starting_node, None, ("attention", "torch")),
        (_masked_and_scaled, None, ("attention", "torch")),
        (models.by_sdpa, "sdpa", ("attention", "torch")),
        (_unbiased, None, ("attention", "sdpa")),
        (_unbiased, "torch", ("attention", "torch")),
        (_mean_of_outer, None, ("outer_projection", "torch")),
    ],
)
def test_a_backend_can_be_forced_and_asked_for(ranks, model, forced, expected):
    def body(mesh, edges):
        with su.kernel_backend(forced) as calls:
            assert_matches_serial(mesh, model, *edges, rtol=1e-4, atol=1e-4)
        return set(calls)

    assert ranks.run(partial(body, edges=_edges()), (2, 3)) == [{expected}] * 6


def test_attention_that_fits_no_kernel_streams_as_written(ranks):
    def body(mesh, edges):
        with su.kernel_backend() as calls:
            assert_matches_serial(mesh, models.by_einsum, *edges, rtol=1e-4, atol=1e-4)
        return set(calls)

    assert ranks.run(partial(body, edges=_edges()), (2, 3)) == [set()] * 6


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match=r"one of .*'triton'\], not 'fast'"), su.kernel_backend("fast"):
        pass


@contextlib.contextmanager
def first_choice(fault):
    """A new attention backend, which is preferred to all others."""

    def forward(form, tensors):
        if fault == "build":
            raise RuntimeError("ptxas died")
        result, *statistics = attention.TORCH.forward(form, tensors)
        if fault == "masked rows":
            result = result * (sum(tensors[3:]).amax(-1, keepdim=True) > -1e8)
        return [result.roll(1, -2) if fault == "forward" else result, *statistics]

    def backward(form, *args):
        grads = attention.TORCH.backward(form, *args)
        return [*grads[:-1], grads[-1] * 1.01] if fault == "bias gradient" else grads

    backend = interface.Backend("new", forward, backward, devices=("cpu",), package="absent" * (fault == "missing"))
    with mock.patch.dict(selection.BACKENDS, attention=[backend, attention.TORCH]):
        yield


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("forward", "the result is off"),
        ("masked rows", "the result is off"),
        ("bias gradient", "the gradient of operand 4 is off"),
        ("build", "RuntimeError: ptxas died"),
        ("missing", "absent is not installed"),
    ],
)
def test_a_kernel_that_is_wrong_on_one_rank_is_dropped_by_all(ranks, fault, message):
    def body(mesh, edges):
        with first_choice(fault if dist.get_rank() == 1 else None), su.kernel_backend() as calls:
            with pytest.warns(RuntimeWarning, match=f"new backend .* on rank 1: {message}"):
                assert_matches_serial(mesh, models.starting_node, *edges)
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                assert_matches_serial(mesh, models.starting_node, *edges)
        return calls

    # Rank 1 holds nothing.
    edges = [pair((6, 0, 5), None, 4, batch=1) for _ in "zb"]
    assert ranks.run(partial(body, edges=edges), (3,)) == [{("attention", "torch"): 2}] * 3


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode, partial(torch.autocast, "cpu")])
def test_the_check_leaves_no_trace_in_the_callers_checkpoint_or_generator(context):
    q, bias = randn(7, 2, 3).requires_grad_(), randn(7, 7, 2)
    state = torch.get_rng_state()
    with first_choice(None), su.kernel_backend() as calls, context():
        result = checkpoint(su.attention_pair_bias, q, q, q, bias, use_reentrant=False)
        if result.requires_grad:
            result.sum().backward()
    assert set(calls) == {("attention", "new")} and torch.equal(torch.get_rng_state(), state)


def test_each_dtype_is_checked_on_its_own():
    def forward(form, tensors):
        return [attention.TORCH.forward(form, tensors)[0] + (form.dtype == torch.float16)]

    backend = attention.TORCH._replace(name="new", forward=forward, devices=("cpu",))
    with mock.patch.dict(selection.BACKENDS, attention=[backend, attention.TORCH]):
        found = {check.dtype: check.status for check in su.check_kernels("cpu")}
    assert found == {torch.float32: "passed", torch.bfloat16: "passed", torch.float16: "failed"}
    assert {(check.backend, check.status) for check in su.check_kernels("cpu")} == {("sdpa", "passed")}


def test_explicit_layers_hold_no_logits_of_plain_tensors():
    q, bias = (torch.randn(96, 96, *shape, requires_grad=True) for shape in ((2, 4), (2,)))
    with meter() as reading:
        su.triangle_attention(q, q, q, bias).sum().backward()
    assert reading.largest <= q.nbytes


def test_explicit_layers_of_plain_tensors_can_be_transformed():
    q, bias, weight = randn(2, 5, 2, 3), randn(2, 5, 5, 2), randn(4, 9)

    def layers(q, bias):
        return su.attention_pair_bias(q, q.cos(), q, bias), su.outer_product_mean(q, q.cos(), weight)

    assert_close(torch.vmap(layers)(q, bias), layers(q, bias))
    assert_close(torch.compile(layers, backend="eager", fullgraph=True)(q, bias), layers(q, bias))
    leaves = q.requires_grad_(), bias.requires_grad_()
    assert torch.autograd.gradcheck(layers, leaves, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(layers, leaves, fast_mode=True)


def test_keys_on_several_ranks_use_the_kernel_and_merge(ranks):
    def body(mesh, q, bias):
        with su.kernel_backend() as calls:
            assert_matches_serial(
                mesh, lambda q, bias: su.attention_pair_bias(q, q.cos(), q, bias, q[..., 0, 0] > 0), q, bias
            )
        return set(calls)

    q, bias = Sharded(randn(1, 150, 2, 2), (1, (70, 80)), None), pair((70, 80), (60, 0, 90), 2, batch=1)
    assert ranks.run(partial(body, q=q, bias=bias), (2, 3)) == [{("attention", "torch")}] * 6


def test_the_example_in_the_docs_runs():
    page = (Path(__file__).parents[2] / "docs" / "kernels.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(example, {})

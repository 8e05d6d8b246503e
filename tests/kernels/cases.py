"""Calls of the kernels, and their comparison with the mathematics in float64."""

import math

import torch
from torch.testing import assert_close

from shard_utils._kernels.attention import Attention, Bias, Mask
from shard_utils._kernels.outer import OuterProjection

TOLERANCES = {torch.float64: 1e-11, torch.float32: 3e-5, torch.float16: 1e-2, torch.bfloat16: 8e-2}
T, F = True, False


def attention(dtype, biases=(), mask=None, learned=(), batch_dims=2, widths=(8, 8), **options):
    needs_grad = (T, T, T, *(place in learned for place in range(len(biases) + bool(mask))))
    biases = tuple(Bias(dtype, spans) for spans in biases)
    wide = torch.promote_types(dtype, torch.float32)
    return Attention(dtype, batch_dims, widths, 0.4, wide, biases, mask, needs_grad, **options)


FORMS = {
    "plain": lambda dtype: attention(dtype, batch_dims=0),
    "triangle": lambda dtype: attention(dtype, [(F, T, T, T)], Mask((T, F, F, T), -1e4, T), learned=[0]),
    "two biases": lambda dtype: attention(dtype, [(F, F, T), (T, T, T)], learned=[1], batch_dims=1, widths=(5, 19)),
    "hidden rows": lambda dtype: attention(dtype, mask=Mask((F, T, F), -math.inf, F), batch_dims=1, is_safe=True),
    "padding": lambda dtype: attention(dtype, mask=Mask((T, F, T), -math.inf, T), batch_dims=1, is_safe=True),
    "outer": lambda dtype: OuterProjection(dtype, (9, 5, 19), (T, T, T, F)),
}


def mathematics(form, tensors):
    if isinstance(form, OuterProjection):
        a, b, weight, divisor = tensors
        return torch.einsum("nsic,nsjd,ecd->nije", a, b, weight) / divisor[..., None]
    q, k, v, *terms = tensors
    logits = q @ k.mT * form.scale + sum(terms[: len(form.biases)])
    if form.mask:
        logits = logits.masked_fill(terms[-1] == form.mask.hides, form.mask.fill)
    is_blind = (logits == -math.inf).all(-1, keepdim=True)
    return (logits.masked_fill(is_blind, 0).softmax(-1) * ~is_blind) @ v


def expected(form, tensors, grad):
    exact = [t.double().detach().requires_grad_() if t.is_floating_point() else t for t in tensors]
    result = mathematics(form, exact)
    asked = [tensor for tensor, is_needed in zip(exact, form.needs_grad, strict=True) if is_needed]
    return [result.detach(), *torch.autograd.grad(result, asked, grad.double())]


def assert_near(actual, wanted, dtype):
    for ours, theirs in zip(actual, wanted, strict=True):
        assert_close(ours.double(), theirs, rtol=0, atol=TOLERANCES[dtype] * max(float(theirs.abs().max()), 0.1))


def assert_right(backend, form, device="cpu", tensors=None):
    tensors = tensors or form.examples(torch.device(device))[0]
    outputs = backend.forward(form, tensors)
    grad = torch.arange(outputs[0].numel(), device=device).cos().to(form.dtype).view(outputs[0].shape)
    grads = backend.backward(form, tensors, grad, outputs if outputs[1:] else ())
    assert outputs[0].dtype == form.dtype
    assert_near([outputs[0], *(g for g in grads if g is not None)], expected(form, tensors, grad), form.dtype)


def assert_halves_merge(backend, dtype, device="cpu"):
    """As two ranks would: each takes some keys, and backward starts from the merged statistics."""
    form = FORMS["triangle"](dtype)._replace(is_partial=True)
    tensors = form.examples(torch.device(device))[0]
    q, k, v, bias, mask = tensors
    halves = [[q, k[..., s, :], v[..., s, :], bias[..., s], mask[..., s]] for s in (slice(3), slice(3, None))]
    sums, peaks, totals = map(torch.stack, zip(*(backend.forward(form, half) for half in halves), strict=True))
    peak = peaks.amax(0)
    total = (totals * (peaks - peak).exp()).sum(0)
    result = (sums * (peaks - peak).exp()[..., None]).sum(0) / total[..., None]
    logits = (q.double() @ k.double().mT * form.scale + bias).masked_fill(mask, form.mask.fill)
    grad = result.cos().to(dtype)
    first, second = (backend.backward(form, half, grad, [result, peak, total]) for half in halves)
    grads = [first[0] + second[0], *(torch.cat([first[i], second[i]], dim) for i, dim in ((1, -2), (2, -2), (3, -1)))]
    assert_near([peak + total.log(), result, *grads], [logits.logsumexp(-1), *expected(form, tensors, grad)], dtype)


def assert_mask_bias_absorbs_logits(backend, dtype, device="cpu"):
    form = attention(dtype, [(F, T), (T, T)], batch_dims=0)._replace(logit_dtype=dtype)
    q, k, v, mask, bias = form.examples(torch.device(device))[0]
    tensors = [q, k, v, torch.full_like(mask, max(-1e9, torch.finfo(dtype).min * 0.9)), bias]
    outputs = backend.forward(form, tensors)
    of_v = backend.backward(form, tensors, torch.ones_like(q), outputs if outputs[1:] else ())[2]
    uniform = [v.double().mean(0).expand(q.shape), torch.full_like(v, len(q) / len(k), dtype=torch.float64)]
    assert_near([outputs[0], of_v], uniform, dtype)

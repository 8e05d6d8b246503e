"""Window ops with random arguments, on random cuts."""

import itertools
import math
import random
from functools import partial

import torch
import torch.nn.functional as F

from shardtensor.testing import Sharded


class Draw(random.Random):
    def __init__(self, seed, mesh_shape):
        super().__init__(seed)
        self.mesh_shape, self.generator = mesh_shape, torch.Generator(torch.get_default_device()).manual_seed(seed)

    def randn(self, *shape):
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    def ints(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def flag(self):
        return self.random() < 0.5

    def sharded(self, whole):
        """Mostly on the spatial dims, with empty shards as likely as any."""
        dims = sorted(range(whole.ndim), key=lambda dim: self.random() + (dim < 2) * 0.6)
        cuts = []
        for side, dim in zip(self.mesh_shape, dims, strict=False):
            edges = [0, *sorted(self.ints(side - 1, 0, whole.shape[dim])), whole.shape[dim]]
            cuts.append((dim, [stop - start for start, stop in itertools.pairwise(edges)]))
        return Sharded(whole, *cuts)

    def image(self, ndim, channels=2):
        whole = self.randn(self.randint(1, 2), channels, *self.ints(ndim, 1, (23, 12, 7)[ndim - 1]))
        if ndim == 2 and self.random() < 0.25:
            whole = whole.contiguous(memory_format=torch.channels_last)
        return self.sharded(whole)


def convolution(draw):
    ndim, groups = draw.randint(1, 3), draw.randint(1, 2)
    stride, padding = draw.ints(ndim, 1, 3), draw.ints(ndim, 0, 4)
    if draw.random() < 0.2:
        stride, padding = 1, "same"
    layer = getattr(torch.nn, f"Conv{ndim}d")(
        2 * groups,
        3 * groups,
        draw.ints(ndim, 1, 4),
        stride,
        padding,
        draw.ints(ndim, 1, 2),
        groups,
        draw.flag(),
        draw.choice(["zeros"] * 5 + ["reflect", "replicate", "circular"]),
        dtype=torch.float64,
    )
    for parameter in layer.parameters():
        parameter.data = draw.randn(*parameter.shape)
    return layer.requires_grad_(draw.random() < 0.8), draw.image(ndim, 2 * groups)


def transposed_convolution(draw):
    ndim, groups = draw.randint(1, 3), draw.randint(1, 2)
    stride = draw.ints(ndim, 1, 3)
    function = partial(
        getattr(F, f"conv_transpose{ndim}d"),
        stride=stride,
        padding=draw.ints(ndim, 0, 3),
        output_padding=[draw.randint(0, n - (draw.random() < 0.9)) for n in stride],
        groups=groups,
        dilation=draw.ints(ndim, 1, 2),
    )
    weight = draw.randn(2 * groups, 3, *draw.ints(ndim, 1, 4))
    return function, draw.image(ndim, 2 * groups), weight, draw.randn(3 * groups) if draw.flag() else None


def _pooling(draw, ndim):
    kernel = draw.ints(ndim, 1, 5)
    padding = [draw.randint(0, n // 2) for n in kernel]
    stride = draw.ints(ndim, 1, 4) if draw.flag() else kernel
    return {"kernel_size": kernel, "stride": stride, "padding": padding, "ceil_mode": draw.flag()}


def _with_ties(draw, ndim):
    x = draw.image(ndim)
    x.whole.round_().masked_fill_(x.whole < 0, -math.inf if draw.flag() else -1)
    return x


def max_pool(draw):
    ndim = draw.randint(1, 3)
    x = _with_ties(draw, ndim)
    dilation = [draw.randint(1, min(2, length)) for length in x.whole.shape[2:]]
    return partial(getattr(F, f"max_pool{ndim}d"), **_pooling(draw, ndim), dilation=dilation, return_indices=True), x


def average_pool(draw):
    ndim = draw.randint(1, 3)
    options = _pooling(draw, ndim) | {"count_include_pad": draw.flag()}
    if ndim > 1 and draw.random() < 0.3:
        options["divisor_override"] = 7
    return partial(getattr(F, f"avg_pool{ndim}d"), **options), draw.image(ndim)


def adaptive_pool(draw):
    ndim = draw.randint(1, 3)
    size = draw.ints(ndim, 1, 9)
    if draw.flag():
        return partial(getattr(F, f"adaptive_avg_pool{ndim}d"), output_size=size), draw.image(ndim)
    return partial(getattr(F, f"adaptive_max_pool{ndim}d"), output_size=size, return_indices=True), _with_ties(
        draw, ndim
    )


def pad(draw):
    ndim, mode = draw.randint(1, 3), draw.choice(["constant", "reflect", "replicate", "circular"])
    x = draw.image(ndim)
    widths = [draw.randint(-(n // 4), min(n, 4)) for n in reversed(x.whole.shape[2:]) for _ in "ab"]
    return partial(F.pad, pad=widths, mode=mode), x


def interpolate(draw):
    ndim = draw.choice([1, 2, 2, 3])
    smooth = (["linear"], ["bilinear", "bicubic"], ["trilinear"])[ndim - 1]
    options = {"mode": draw.choice(["nearest", "nearest-exact", "area", *smooth, *smooth])}
    if options["mode"] in smooth:
        options |= {"align_corners": draw.flag(), "antialias": ndim == 2 and draw.flag()}
    if options.get("antialias"):  # Torch's CPU kernel is itself wrong when the result is one pixel wide.
        return partial(F.interpolate, size=draw.ints(2, 2, 20), **options), draw.image(2)
    if draw.flag():
        options["size"] = draw.ints(ndim, 1, 20)
    else:
        options["scale_factor"] = [draw.choice([0.3, 0.5, 1.0, 1.5, 1.7, 2.0, 3.0]) for _ in range(ndim)]
        options["recompute_scale_factor"] = draw.flag()
    return partial(F.interpolate, **options), draw.image(ndim)


def patches(draw):
    x = draw.image(2, 4)
    window = {name: draw.ints(2, 1, 3) for name in ("kernel_size", "dilation", "padding", "stride")}
    dim, size, step = draw.randint(2, 3), draw.randint(1, 4), draw.randint(1, 4)
    functions = [
        partial(F.unfold, **window),
        lambda x: F.fold(F.unfold(x, **window).sin(), x.shape[2:], **window),
        lambda x: x.unfold(dim, size, step) * 2,
        lambda x: x.unfold(2, size, step).unfold(3, step, size).sum(-1),
        lambda x: F.pixel_shuffle(x, 2),
        lambda x: F.pixel_unshuffle(F.pad(x, (x.shape[3] % 2, 0, 0, x.shape[2] % 2)), 2),
    ]
    return draw.choice(functions), x


def _batch_norm(norm, training, x, weight, bias):
    means, variances = torch.linspace(-1, 1, 6).double(), torch.linspace(1, 2, 6).double()
    return norm(x, means, variances, weight, bias, training, 0.3), means, variances


def normalisation(draw):
    x = draw.image(draw.randint(1, 3), 6)
    groups, shape = draw.choice([1, 2, 3, 6]), x.whole.shape[draw.randint(1, 2) :]
    by_channel, by_place = ([draw.randn(*size) if draw.flag() else None for _ in "wb"] for size in ([6], shape))
    return draw.choice(
        [
            (partial(_batch_norm, F.batch_norm, draw.flag()), x, *by_channel),
            (partial(_batch_norm, F.instance_norm, draw.flag()), x, *by_channel),
            (lambda x, w, b: F.group_norm(x, groups, w, b if w is not None else None), x, *by_channel),
            (lambda x, w, b: F.layer_norm(x, shape, w, b), x, *by_place),
            (lambda x, w: F.rms_norm(x, shape, w), x, by_place[0]),
        ]
    )


FAMILIES = [
    convolution,
    transposed_convolution,
    max_pool,
    average_pool,
    adaptive_pool,
    pad,
    interpolate,
    patches,
    normalisation,
]

"""Comparing a function on sharded arguments with the same function on whole ones."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardtensor._base.trees import map_leaves, named_tensors
from shardtensor._domain.block import domain_parallel
from shardtensor._domain.scatter import materialize
from shardtensor._layout.cuts import Cut
from shardtensor._layout.grid import Grid
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._tensor.conversion import reshard
from shardtensor._tensor.local import as_sample
from shardtensor._tensor.tensor import ShardTensor


class Sharded:
    """A test argument: a whole tensor, and for each mesh axis ``(dim, each rank's length)`` or None.

    ``Sharded(pair, (1, [5, 2]), (2, [3, 0, 4]))`` is tiled over a 2x3 mesh.
    """

    def __init__(self, whole: Tensor, *cuts: tuple[int, Sequence[int]] | None) -> None:
        self.whole, self.cuts = whole, cuts

    def on(self, mesh: DeviceMesh) -> ShardTensor:
        """The sharded tensor. Every rank must hold the same ``whole``."""
        grid, cuts = Grid.of(mesh), {}
        for axis, (side, cut) in enumerate(zip(grid.shape, self.cuts, strict=True)):
            if cut is not None:
                dim, lengths = cut[0] % self.whole.ndim, cut[1]
                if len(lengths) != side or sum(lengths) != self.whole.shape[dim] or dim in cuts:
                    raise ValueError(f"{self.cuts} does not cut {tuple(self.whole.shape)} over a {grid.shape} mesh.")
                cuts[dim] = Cut.from_lengths({axis: side}, lengths)
        spec = ShardTensorSpec.whole(grid, self.whole.shape).with_cuts(cuts)
        return as_sample(reshard(self.whole.detach().to(grid.device), spec))


def _tensors(tree: Any) -> list[Tensor]:
    return list(named_tensors(tree).values())


def _evaluate(function: Callable[..., Any], args: Any, place: Callable[[Any], Any], backward: bool) -> Any:
    function, args = (
        copy.deepcopy(function) if isinstance(function, nn.Module) else function,
        map_leaves(lambda _, a: place(a), args),
    )
    leaves = [t.requires_grad_() for t in _tensors(args) if backward and (t.is_floating_point() or t.is_complex())]
    leaves += function.parameters() if isinstance(function, nn.Module) else ()
    torch.manual_seed(0)
    result = function(*args)
    outputs = [output for output in _tensors(result) if output.requires_grad]
    if backward and outputs:
        # Each element gets its own weight, so that a gradient in the wrong place shows.
        weights = (torch.arange(out.numel(), device=out.device).double().cos().view(out.shape) for out in outputs)
        torch.autograd.backward(outputs, [weight.to(out.dtype) for weight, out in zip(weights, outputs, strict=True)])
    return result, leaves


def assert_matches_serial(
    mesh: DeviceMesh,
    function: Callable[..., Any],
    *args: Any,
    backward: bool = True,
    stays_sharded: bool = False,
    strict: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """On every rank of ``mesh``, check that a function or module gives what plain PyTorch does.

    Args:
        args: Its arguments, equal on every rank. Each :class:`Sharded` is sharded; tensors stay plain.
        backward: Also compare the gradients of all floating-point arguments and parameters.
        stays_sharded: Require that the first result is not whole on every rank.
        strict: Run inside ``domain_parallel(strict=True, serial_rng=True)``, so that gathering fails.
        rtol, atol: As for ``torch.testing.assert_close``.
    """
    device = Grid.of(mesh).device

    def whole(arg: Any) -> Any:
        arg = arg.whole if isinstance(arg, Sharded) else arg
        return arg.detach().to(device, copy=True) if isinstance(arg, Tensor) else arg

    expected, expected_leaves = _evaluate(function, args, whole, backward)
    with domain_parallel(mesh, strict=True, serial_rng=True) if strict else nullcontext():
        actual, leaves = _evaluate(
            function, args, lambda a: a.on(mesh) if isinstance(a, Sharded) else whole(a), backward
        )
    # All collectives come before any assertion, so a rank that fails leaves no other waiting.
    values, grads = materialize((actual, [leaf.grad for leaf in leaves]))
    for leaf in leaves:
        if leaf.grad is not None and getattr(leaf.grad, "spec", None) != getattr(leaf, "spec", None):
            raise AssertionError(f"A gradient is not laid out as its tensor is: {leaf.grad!r} for {leaf!r}")
    torch.testing.assert_close(
        {"results": values, "gradients": grads},
        {"results": expected, "gradients": [leaf.grad for leaf in expected_leaves]},
        rtol=rtol,
        atol=atol,
        equal_nan=True,
    )
    if stays_sharded and not (isinstance(first := _tensors(actual)[0], ShardTensor) and first.spec.cut_axes):
        raise AssertionError("The result is whole on every rank.")

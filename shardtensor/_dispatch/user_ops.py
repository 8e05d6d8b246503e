"""The two short ways to teach the library an op of your own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardtensor._base.context import local_work
from shardtensor._base.errors import ShardingError
from shardtensor._base.trees import map_tensors, tensors_in
from shardtensor._dispatch import equations, registry
from shardtensor._dispatch.layouts import Operand, choose_cuts, spec_for
from shardtensor._tensor.conversion import join_pieces, local_piece
from shardtensor._tensor.lineage import note_plain
from shardtensor._tensor.local import grid_of, owned, spec_of
from shardtensor._tensor.tensor import ShardTensor


def register_rule(op: Any, equation: str | Callable[..., str | None], *, may_fail: bool = False) -> None:
    """Say how the dims of an op's tensors correspond, so that each rank can run it on its own shards.

    Args:
        op: An aten op, or a ``torch.library.custom_op`` that has a fake implementation.
        equation: A string such as ``"...i_,...j_->...ij"``, or a function of the op's arguments
            that returns one (or None, to gather). Dims with the same letter are cut alike, ``_`` is
            a dim that must be whole, ``*`` a tensor that must be, and ``...`` any number of dims that
            broadcast. An output is summed over the letters that it lacks. The last term on each side
            stands for all the tensors that follow it.
        may_fail: Whether the op can raise on some ranks' values only. The ranks then compare notes
            after each call, so that all of them raise.
    """
    registry.rule(op, may_fail=may_fail)(equation if callable(equation) else lambda *_, **__: equation)


def local_map(function: Callable[..., Any], equation: str) -> Callable[..., Any]:
    """Wrap a function of plain tensors so that it runs on each rank's shards. Gradients flow through it.

    ``equation`` declares the layouts, as for :func:`register_rule`, with a term for each tensor
    argument in order. Shards may be empty. The function must not communicate, nor write to its
    arguments. If it raises on any rank, it raises on all.
    """

    @functools.wraps(function)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in([*args, *kwargs.values()])
        if not any(isinstance(tensor, ShardTensor) for tensor in tensors):
            return function(*args, **kwargs)
        grid, shapes = grid_of(function, tensors), [tensor.shape for tensor in tensors]
        note_plain(grid, "local_map", [tensor for tensor in tensors if not isinstance(tensor, ShardTensor)])
        parsed = equations.parse(equation, shapes, [])
        operands = [Operand(spec_of(t, grid), labels) for t, labels in zip(tensors, parsed.inputs, strict=True)]
        kept = equation.partition("->")[2]
        output = tuple(label for label in parsed.lengths if label[0] in kept)
        cuts = choose_cuts(grid, operands, output, parsed.lengths)

        def other_axes(labels: equations.Labels) -> list[int]:
            return [axis for label, cut in cuts.items() if label not in labels for axis in cut.axes]

        pieces = (
            local_piece(tensor, spec_for(grid, tensor.shape, labels, cuts), other_axes(labels))
            for tensor, labels in zip(tensors, parsed.inputs, strict=True)
        )
        with local_work():
            local_args = map_tensors(lambda _: next(pieces), args)
            local_kwargs = {name: map_tensors(lambda _: next(pieces), value) for name, value in kwargs.items()}
            results = grid.agree(lambda: function(*local_args, **local_kwargs))
            terms = iter(grid.agree(lambda: equations.output_labels(equation, [t.shape for t in tensors_in(results)])))

            def join(local: Tensor) -> Tensor:
                labels = next(terms)
                shape = [
                    parsed.lengths[name] if name in cuts else n for name, n in zip(labels, local.shape, strict=True)
                ]
                spec = spec_for(grid, shape, labels, cuts).with_partial(other_axes(labels))
                found = grid.all_objects((spec.shape, local.dtype, local.shape == spec.local_shape))
                if len(set(found)) > 1 or not found[0][2]:
                    raise ShardingError(f'The results of {function} do not have the layout that "{equation}" declares.')
                result = join_pieces(local, spec)
                for tensor in (result, *tensors) if owned(local, *tensors) is not local else ():
                    if isinstance(tensor, ShardTensor):  # A write to one of them reaches the other unseen.
                        tensor._shards.expose()
                return join_pieces(local_piece(result, spec.summed), spec.summed) if spec.partial else result

            return map_tensors(join, results)

    return mapped

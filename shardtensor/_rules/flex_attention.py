"""``flex_attention``: each rank runs torch's own op on its queries, against all the keys of its batch entries."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardtensor._base.context import local_work
from shardtensor._dispatch.call import Call, tensors_in
from shardtensor._dispatch.fallback import report_gather
from shardtensor._dispatch.layouts import resized
from shardtensor._layout.cuts import Cut
from shardtensor._layout.grid import Grid
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._layout.strides import order_of
from shardtensor._tensor.conversion import join_pieces, local_piece, reshard
from shardtensor._tensor.local import grid_of, spec_of, whole
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch import flex

BATCH, QUERIES = 0, 2
#: A modification's arguments for the batch entry, the head, the query and the key.
_INDICES = 4


def _working_layout(grid: Grid, tensors: Sequence[Tensor], blocks: flex.Blocks) -> ShardTensorSpec:
    """The queries' layout: the batch stays cut, and all the other axes that are in use cut the queries."""
    query, key = tensors[:2]
    spec = spec_of(query, grid).summed.ordered([BATCH, QUERIES])
    batch = spec.cuts[BATCH] if len(key) == len(query) else None
    used = {axis for tensor in tensors for axis in spec_of(tensor, grid).cut_axes}
    axes, length = tuple(sorted(used - set(batch.axes if batch else ()))), query.shape[QUERIES]
    cut, block = spec.cuts[QUERIES], blocks.size[0]
    if axes and block < length:  # With whole blocks on each rank, its mask is a slice of the given one.
        counts = Cut.balanced(grid.sides(axes), -(-length // block)).lengths
        stops = [min(length, block * sum(counts[:rank])) for rank in range(len(counts) + 1)]
        cut = Cut.from_lengths(grid.sides(axes), list(map(operator.sub, stops[1:], stops)))
    elif not (cut and cut.axes == axes):
        cut = grid.cut(axes, length) if axes else None
    return ShardTensorSpec.whole(grid, query.shape).with_cuts({BATCH: batch, QUERIES: cut})


def _starts(spec: ShardTensorSpec) -> list[int]:
    return [runs[0][0] if runs else 0 for runs in spec.box()]


def _captured_layouts(mod: Any, first: int, captured: Sequence[Any], queries: ShardTensorSpec) -> list[Any]:
    """A captured tensor is cut as the queries are, in dims that only the batch's or the query's index ever picks.

    ``mod`` is the compiler's graph of a modification, whose index arguments begin at ``first``.
    """
    inputs = [node for node in mod.graph.nodes if node.op == "placeholder"] if hasattr(mod, "graph") else []
    layouts = []
    for place, tensor in enumerate(captured, first + _INDICES):
        spec = ShardTensorSpec.whole(queries.grid, tensor.shape) if isinstance(tensor, Tensor) else None
        uses = list(inputs[place].users) if inputs and isinstance(tensor, ShardTensor) else []
        if spec and uses and all(use.target is operator.getitem and use.args[0] is inputs[place] for use in uses):
            picks = [use.args[1] if isinstance(use.args[1], tuple) else use.args[1:] for use in uses]
            if all(isinstance(index, torch.fx.Node | int) for pick in picks for index in pick):
                for role in (BATCH, QUERIES):
                    for dim, indices in enumerate(zip(*picks, strict=False)):
                        if set(indices) == {inputs[first + role]} and spec.shape[dim] == queries.shape[role]:
                            spec = spec.with_cuts({dim: queries.cuts[role]})
                            break
        layouts.append(spec)
    return layouts


class _Piece(NamedTuple):
    """This rank's piece of a captured tensor, which takes global indices."""

    local: Tensor
    starts: list[int]

    def __getitem__(self, index: Any) -> Tensor:  # type: ignore[override]
        pairs = zip(index if isinstance(index, tuple) else (index,), self.starts, strict=False)
        return self.local[tuple(each - start if start else each for each, start in pairs)]


def _on_local_indices(mod: Any, first: int, queries: ShardTensorSpec, layouts: Sequence[Any]) -> Callable[..., Tensor]:
    starts = _starts(queries)

    def shifted(*args: Any) -> Tensor:
        indices, captured = args[first : first + _INDICES], args[first + _INDICES :]
        pieces = [
            _Piece(each, _starts(spec)) if spec and spec.cut_axes else each
            for each, spec in zip(captured, layouts, strict=True)
        ]
        return mod(
            *args[:first], *(i + start if start else i for i, start in zip(indices, starts, strict=True)), *pieces
        )

    return shifted


def _local_blocks(blocks: flex.Blocks, queries: ShardTensorSpec) -> flex.Blocks:
    starts, (entries, _, rows, _), block = _starts(queries), queries.local_shape, blocks.size[0]

    def local(table: Tensor) -> Tensor:
        table = whole(table)
        table = table.narrow(BATCH, starts[BATCH], entries) if len(table) > 1 else table
        return table.narrow(QUERIES, starts[QUERIES] // block, -(-rows // block)).contiguous()

    lengths = min(rows, blocks.lengths[0]), blocks.lengths[1]
    return blocks._replace(
        tables=tuple(each if each is None else local(each) for each in blocks.tables), lengths=lengths
    )


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any,
    block_mask: tuple[Any, ...],
    scale: float,
    options: dict[str, Any],
    for_scores: Sequence[Any] = (),
    for_mask: Sequence[Any] = (),
) -> tuple[Tensor, ...]:
    tensors, blocks = tensors_in([query, key, value, for_scores, for_mask]), flex.Blocks.of(block_mask)
    grid = grid_of("flex_attention", tensors_in([tensors, block_mask]))
    queries = _working_layout(grid, tensors, blocks)
    score_layouts = _captured_layouts(score_mod, 1, for_scores, queries)
    mask_layouts = _captured_layouts(blocks.mask_mod, 0, for_mask, queries)

    def piece(tensor: Any, spec: ShardTensorSpec | None) -> Any:
        if spec is None:
            return tensor
        return local_piece(tensor, spec, [axis for axis in queries.cut_axes if axis not in spec.cut_axes])

    for tensor, spec in zip([*for_scores, *for_mask], score_layouts + mask_layouts, strict=True):
        if spec and not spec.cut_axes:
            report_gather(Call(torch.ops.aten.index.Tensor, (tensor,), {}, grid), tensor, spec, is_routine=True)
    keys = [ShardTensorSpec.whole(grid, each.shape).with_cuts({BATCH: queries.cuts[BATCH]}) for each in (key, value)]
    results: Sequence[Tensor]
    with local_work():
        operands = piece(query, queries), piece(key, keys[0]), piece(value, keys[1])
        for_scores = tuple(map(piece, for_scores, score_layouts))
        for_mask = tuple(map(piece, for_mask, mask_layouts))
        blocks = _local_blocks(blocks, queries)
        if operands[0].numel():
            blocks = blocks._replace(mask_mod=_on_local_indices(blocks.mask_mod, 0, queries, mask_layouts))
            score_mod = _on_local_indices(score_mod, 1, queries, score_layouts)
            results = flex.flex_attention(*operands, score_mod, blocks.flat(), scale, options, for_scores, for_mask)
        else:
            results = _empty_results(*operands, *tensors_in(for_scores))
        order = [*(dim for dim in order_of(query.stride()) if dim != 3), 3]  # As torch lays its output out.
        rows = queries.with_dims(queries.dims[:-1])
        output = join_pieces(results[0], rows.with_dims([*rows.dims, (value.shape[-1], None)]), order)
        statistics = join_pieces(results[1], rows), join_pieces(results[2].detach(), rows)
    home = spec_of(query, grid).summed
    return reshard(output, resized(home, output.shape)) if home.cut_axes else output, *statistics


def _empty_results(query: Tensor, key: Tensor, value: Tensor, *captured: Tensor) -> tuple[Tensor, ...]:
    """For a rank with no queries. They depend on every input, so that it joins the others' backward pass."""
    nothing = sum(tensor[None][:0].sum() for tensor in (query, key, value, *captured))
    is_autocast = torch.is_autocast_enabled(query.device.type) and query.dtype != torch.float64
    dtype = torch.get_autocast_dtype(query.device.type) if is_autocast else query.dtype
    statistic = (query.new_empty(query.shape[:-1]) + nothing).to(torch.promote_types(dtype, torch.float32))
    return (query.new_empty(*query.shape[:-1], value.shape[-1]) + nothing).to(dtype), statistic, statistic


ShardTensor.register_function_handler(flex.flex_attention, lambda _, __, args, kwargs: _attend(*args, **kwargs))

"""Running an op that has a rule: line the operands up, run it on each rank's shards, and wrap the results."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardtensor import _torch
from shardtensor._base import context as _context
from shardtensor._base.errors import ShardingError
from shardtensor._base.trees import tensors_in
from shardtensor._communication.movement import move
from shardtensor._dispatch import equations, pieces
from shardtensor._dispatch.call import Call
from shardtensor._dispatch.fallback import report_gather
from shardtensor._dispatch.layouts import Cuts, Operand, choose_cuts, free_axes, spec_for
from shardtensor._dispatch.pieces import Divided, Limit
from shardtensor._dispatch.registry import Rule
from shardtensor._layout import strides
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._tensor.local import fetch, owned
from shardtensor._tensor.shards import Shards
from shardtensor._tensor.tensor import ShardTensor


def _operand(tensor: Tensor, spec: ShardTensorSpec, labels: equations.Labels) -> Operand:
    return Operand(spec, labels, frozenset(dim for dim, stride in enumerate(tensor.stride()) if stride == 0))


class AlignedPlan:
    """Everything about a call that depends only on layouts. It is made once and cached."""

    def __init__(self, call: Call, rule: Rule, equation: str, meta: Any) -> None:
        grid, specs = call.grid, call.specs
        self.rule = rule
        self.may_fail = rule.may_fail(call.tensors) if callable(rule.may_fail) else rule.may_fail
        #: Some kernels, such as layer norm's backward, take it on trust that an operand is contiguous.
        self.keeps_contiguity = equation != "...->..."
        self.is_single = isinstance(meta, Tensor)
        self.metas: list[Tensor | None] = [meta] if self.is_single else list(meta)
        self.in_place = bool(call.written)
        parsed = equations.parse(equation, [s.shape for s in specs], [m if m is None else m.shape for m in self.metas])
        operands = [_operand(*each) for each in zip(call.tensors, specs, parsed.inputs, strict=True)]
        #: Operand index -> the dims that have to be made whole.
        self.lost = {i: dims for i, spec in enumerate(specs) if (dims := [d for d in parsed.whole[i] if spec.cuts[d]])}
        widest = max(parsed.outputs, key=len)
        cuts = operands[0].cuts if self.in_place else choose_cuts(grid, operands, widest, parsed.lengths)
        lead = operands[max(self.lost, key=lambda i: operands[i].stored)] if self.lost else None
        if lead and rule.reshards and not self.in_place:
            cuts = cuts | _borrowed_dim(lead, cuts, widest, parsed.lengths)

        pending = {spec.partial for spec in specs}
        carried = pending.pop() if rule.additive and len(pending) == 1 and _carries_sums(call, self.metas) else ()
        if any(axis in carried for cut in cuts.values() for axis in cut.axes):
            carried = ()
        self.inputs = [spec_for(grid, op.spec.shape, op.labels, cuts).with_partial(carried) for op in operands]
        self.inputs = [old if old == new else new for old, new in zip(specs, self.inputs, strict=True)]
        #: For each output: its layout as computed, its layout as returned, and its strides.
        self.outputs: list[tuple[ShardTensorSpec, ShardTensorSpec, tuple[int, ...]] | None] = []
        for result, labels in zip(self.metas, parsed.outputs, strict=True):
            if result is None:
                self.outputs.append(None)
                continue
            summed = [axis for label, cut in cuts.items() if label not in labels for axis in cut.axes]
            spec = spec_for(grid, result.shape, labels, cuts).with_partial([*carried, *summed])
            final = _restored(spec.summed, lead, rule.reshards) if lead else spec.summed
            self.outputs.append((spec, final, result.stride()))

        largest = max((spec.largest_shard for spec, _, _ in filter(None, self.outputs)), default=0)
        self.gathered = [
            i
            for i, (old, new) in enumerate(zip(specs, self.inputs, strict=True))
            if (i in self.lost or self.in_place) and _spread(new) < _spread(old) and new.largest_shard >= largest
        ]
        self.equation, self.cuts = parsed, cuts
        # A copy to another device may still be under way when it returns, so its pieces could not be joined.
        self._limits = [] if "device" in call.kwargs else self._exceeded_limits()
        self.is_idle = any(not cut.part(grid.coordinate) for cut in cuts.values())
        self.dtypes = [meta if meta is None else meta.dtype for meta in self.metas]
        self.must_rehearse = any(0 in cut.lengths for cut in cuts.values()) and not self.may_fail
        #: Whether each rank just runs the op on the shards that it has.
        self.is_direct = (
            self.inputs == specs
            and not (self.in_place or self.may_fail or self.is_idle or self.must_rehearse or self._limits)
            and all(computed is returned for computed, returned, _ in filter(None, self.outputs))
            and not any(tensor.is_complex() for tensor in call.tensors)
            and (not self.keeps_contiguity or call.op is torch.ops.aten.native_layer_norm.default)
        )

    def _exceeded_limits(self) -> list[Limit]:
        """The limits on a local call that some rank's would pass."""
        tensors = list(zip(self.equation.inputs, self.inputs, strict=True))
        results = zip(self.equation.outputs, self.outputs, strict=True)
        tensors += [(labels, output[0]) for labels, output in results if output]
        limits = [Limit.of(labels, spec.shape) for labels, spec in tensors]
        if self.rule.is_by_rows:
            limits.append(Limit(limits[0].labels, pieces.MOST_ROWS))
        longest = self.equation.lengths | {label: max(cut.lengths) for label, cut in self.cuts.items()}
        return [limit for limit in limits if math.prod(longest[label] for label in limit.labels) > limit.positions]

    def limited(self, function: Callable[..., Any], in_place: bool) -> Callable[..., Any]:
        """The op as a function of shards or of blocks, made safe for any size."""
        if not self._limits:
            return function
        return Divided(function, self.equation.inputs, () if in_place else self.equation.outputs, self._limits)

    def _rehearse(self, call: Call) -> None:
        """Ranks with nothing to do skip the op, so all try it on one element, to share its errors and dtypes."""
        shapes = ([min(n, 1) if cut else n for n, cut in spec.dims] for spec in self.inputs)
        pairs = zip(shapes, call.tensors, strict=True)
        result = call.run_on(torch.ones(shape, dtype=tensor.dtype, device=tensor.device) for shape, tensor in pairs)
        self.dtypes = [out if out is None else out.dtype for out in ([result] if self.is_single else result)]
        self.must_rehearse = False

    def __call__(self, call: Call) -> Any:
        if self.must_rehearse:
            self._rehearse(call)
        for i in self.gathered:
            is_routine = self.rule.reshards or i not in self.lost
            report_gather(call, call.tensors[i], self.inputs[i], self.lost.get(i), is_routine)
        if self.in_place:
            return self._write(call)
        shards = [fetch(tensor, spec) for tensor, spec in zip(call.tensors, self.inputs, strict=True)]
        if self.keeps_contiguity:
            shards = [s.contiguous() if t.is_contiguous() else s for s, t in zip(shards, call.tensors, strict=True)]
        result = self._run(call, shards)
        if self.is_single:
            return self._wrap(call, 0, result)
        return tuple(self._wrap(call, i, None if result is None else result[i]) for i in range(len(self.outputs)))

    def _run(self, call: Call, shards: Sequence[Tensor]) -> Any:
        run = self.limited(lambda *parts: call.run_on(parts), self.in_place)
        if self.may_fail and any(spec.cut_axes for spec in self.inputs):
            return call.grid.agree(lambda: None if self.is_idle else run(*shards))
        return None if self.is_idle else run(*shards)

    def _write(self, call: Call) -> Tensor:
        target, *others = call.tensors
        assert isinstance(target, ShardTensor)
        # Other ranks' copies were taken before the write; an operand that aliases this rank's must be too.
        shards = [
            fetch(t, spec) if t is target else owned(fetch(t, spec), target)
            for t, spec in zip(others, self.inputs[1:], strict=True)
        ]
        with target._shards.writing(self.inputs[0]) as local:
            self._run(call, [local, *shards])
        return target

    def _wrap(self, call: Call, index: int, local: Tensor | None) -> ShardTensor | None:
        output, dtype = self.outputs[index], self.dtypes[index]
        if output is None or dtype is None or (local is None and not self.is_idle):
            return None
        spec = output[0]
        if local is None:
            device = call.kwargs.get("device") or next((t.device for t in call.tensors if t.ndim), call.grid.device)
            local = torch.zeros(spec.local_shape, dtype=dtype, device=device)
        if local.shape != spec.local_shape:
            raise ShardingError(
                f"The rule for {call.op} promises a shard of shape {spec.local_shape}, but the op gave "
                f"{tuple(local.shape)}. An op that takes the length of a sharded dim as an argument needs a handler."
            )
        return self.finished(index, local)

    def finished(self, index: int, local: Tensor) -> ShardTensor:
        """A result in the layout in which it is returned, from the shard that the op computed."""
        spec, final, global_strides = self.outputs[index]  # type: ignore[misc]
        order = strides.order_of(global_strides)
        if spec is not final and not (spec.partial and spec.cuts == final.cuts and _context.defers_sums()):
            local, spec = move(local, spec, final, order), final
            local = local.clone() if local.untyped_storage().nbytes() > local.nbytes else local
        return ShardTensor(Shards(strides.in_order(local, order), spec, global_strides))


def _spread(spec: ShardTensorSpec) -> int:
    return math.prod(spec.grid.sides(spec.cut_axes).values())


def _carries_sums(call: Call, results: Sequence[Tensor | None]) -> bool:
    """A Python number would be added once per term, and rounding to integers is not additive."""
    takes_tensor = [isinstance(argument.type, torch.TensorType) for argument in _torch.schema(call.op).arguments]
    has_number = any(
        is_tensor and not isinstance(arg, Tensor) for is_tensor, arg in zip(takes_tensor, call.args, strict=False)
    )
    return not has_number and all(t.is_floating_point() for t in (*call.tensors, *tensors_in(results)))


def _borrowed_dim(lead: Operand, cuts: Cuts, output: equations.Labels, lengths: dict[str, int]) -> Cuts:
    """Put the axes that an op frees on the longest dim that it does not mind being cut."""
    grid = lead.spec.grid
    axes = [axis for axis in lead.spec.cut_axes if axis in free_axes(grid, cuts.values())]
    labels = [label for label in lead.labels if label and label in output and lengths[label] > 1]
    if not (axes and labels):
        return {}
    label = max(labels, key=lambda label: lengths[label] // (len(cuts[label].parts) if label in cuts else 1))
    return {label: grid.cut(sorted([*axes, *(cuts[label].axes if label in cuts else ())]), lengths[label])}


def _restored(spec: ShardTensorSpec, lead: Operand, any_length: bool) -> ShardTensorSpec:
    """An output's layout with the cuts that the op could not keep put back."""
    if spec.shape == lead.spec.shape:
        return lead.spec.summed
    if len(spec.shape) != len(lead.spec.shape) or not any_length:
        return spec
    dims = zip(spec.shape, lead.spec.dims, strict=True)
    return spec.with_dims(
        (n, cut if n == was or not cut else spec.grid.cut(cut.axes, n) if n > 1 else None) for n, (was, cut) in dims
    )

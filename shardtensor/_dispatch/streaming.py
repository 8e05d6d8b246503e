"""Running an op that has a rule lazily. Its equation says along which dims it can be taken block by block."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardtensor._base import events
from shardtensor._base.trees import tensors_in
from shardtensor._communication.exchange import accumulation_dtype
from shardtensor._dispatch import registry, variants
from shardtensor._dispatch.aligned import AlignedPlan
from shardtensor._dispatch.call import Call
from shardtensor._dispatch.layouts import spec_for
from shardtensor._layout import strides
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._lazy import policy, views
from shardtensor._lazy.evaluation import each_block, evaluating, prepare
from shardtensor._lazy.nodes import Box, Collective, Constant, Dims, Node, Op, Recorded, followed, leaf, narrowed
from shardtensor._tensor import lazy
from shardtensor._tensor.lazy import is_deferred, is_lazy, node_of
from shardtensor._tensor.local import fetch, owned
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch.compiling import is_recording

aten = torch.ops.aten

_NORMALISATIONS = {
    *registry.overloads(aten.native_layer_norm, aten._fused_rms_norm, aten.var, aten.var_mean, aten.std),
    *(aten.mean.dim, aten.linalg_vector_norm.default),
}
#: Ops that do not read their first operand, and the number that each fills it with.
_FILLS: dict[Any, Callable[..., Any]] = {
    aten.empty_like.default: lambda: None,
    **dict.fromkeys((aten.zeros_like.default, aten.zero_.default), lambda: 0),
    aten.ones_like.default: lambda: 1,
    aten.full_like.default: lambda value: value,
    aten.fill_.Scalar: lambda value: value,
}
#: Ops that fail only on an index out of range: from their arguments, each index and the length that it indexes.
_INDICES: dict[Any, Callable[..., list[tuple[Tensor, int]]]] = {
    aten.embedding: lambda table, index, *_: [(index, len(table))],
    aten.index: lambda x, indices: [each for each in zip(indices, x.shape, strict=False) if each[0] is not None],
    **dict.fromkeys((aten.scatter, aten.scatter_), lambda x, dim, index, *_: [(index, x.shape[dim])]),
}
_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default, aten._softmax_backward_data.default)


def can_stream(call: Call, plan: AlignedPlan) -> bool:
    """Others' ops may have effects beside their results, and random draws must keep their order."""
    is_pure = call.op.namespace == "aten" and torch.Tag.nondeterministic_seeded not in call.op.tags
    is_ordinary = not any(tensor.is_complex() for tensor in (*call.tensors, *tensors_in(plan.metas)))
    writes_first = not call.written or (len(call.written) == 1 and call.written[0] is call.args[0])
    return is_pure and is_ordinary and writes_first and not plan.gathered and all(s.largest_shard for s in plan.inputs)


class _Space(NamedTuple):
    """All the dims that an op visits: those of its longest result, and then any that it sums over."""

    spec: ShardTensorSpec
    #: The place of that result.
    main: int
    inputs: list[Dims]
    outputs: list[Dims]

    @staticmethod
    def of(plan: AlignedPlan) -> _Space:
        equation = plan.equation
        longest = max(equation.outputs, key=len)
        main = equation.outputs.index(longest)
        summed = {
            label: equation.lengths[label]
            for each in equation.inputs
            for label in each
            if label and label not in longest
        }
        labels, shape = (*longest, *summed), (*getattr(plan.metas[main], "shape", ()), *summed.values())
        inputs, outputs = (
            [tuple(labels.index(label) if label else None for label in each) for each in side]
            for side in (equation.inputs, equation.outputs)
        )
        return _Space(spec_for(plan.inputs[0].grid, shape, labels, plan.cuts), main, inputs, outputs)

    def sums_into(self, output: int) -> bool:
        return any(dim is not None and dim not in self.outputs[output] for dims in self.inputs for dim in dims)

    def broadcasts(self, operand: int) -> bool:
        """Whether the operand lacks a dim along which the op would be divided into blocks."""
        return any(length > 1 and dim not in self.inputs[operand] for dim, length in enumerate(self.spec.shape[:-1]))


class StreamedPlan:
    """A plan that makes a node if the op is large or an operand is lazy, and else leaves the call to ``eager``."""

    def __init__(self, call: Call, eager: AlignedPlan) -> None:
        self.eager, self._space = eager, _Space.of(eager)
        results = {place: output for place, output in enumerate(eager.outputs) if output}
        elements = max((computed.largest_shard for computed, _, _ in results.values()), default=0)
        self.size = elements * max((meta.dtype.itemsize for meta in tensors_in(eager.metas)), default=0)
        grows = all(2 * spec.largest_shard <= elements for spec in eager.inputs)
        # Any other op on stored operands begins a chain that saves one shard at most.
        self._weight = self.size if grows or call.op in _NORMALISATIONS or call.op in _FILLS else self.size // 2
        self.is_direct = eager.is_direct and self._weight < policy.SMALLEST and not eager.inputs[0].window
        #: Whether a block of each result follows from blocks of the operands, with no sum over blocks or ranks.
        self._is_separable = bool(results) and not any(map(self._space.sums_into, results))
        self._dtypes: list[Any] | None = None

    def __call__(self, call: Call) -> Any:
        if call.op in _NORMALISATIONS and is_lazy(call.tensors[0]):
            policy.before_normalising(node_of(call.tensors[0], self.eager.inputs[0]))
        has_lazy = any(map(is_lazy, call.tensors))
        if not (has_lazy or policy.is_worth_streaming(self._weight) or _is_turn(call)) or _changes_device(call):
            return self.eager(call)
        target = call.tensors[0]._shards if self.eager.in_place else None  # type: ignore[attr-defined]
        if self._is_separable and (target is None or target.can_redefine) and self._cannot_fail(call):
            return self._make_node(call)
        is_whole = is_recording() or not has_lazy or (target is not None and not target.is_followed)
        return self.eager(call) if is_whole else self._run_in_blocks(call)

    def _cannot_fail(self, call: Call) -> bool:
        if not self.eager.may_fail:
            return True
        indices = None if is_recording() else _INDICES.get(call.op.overloadpacket)
        if indices is None or 0 in call.args[0].shape:
            return False
        return not any(((index < 0) | (index >= length)).any() for index, length in indices(*call.args))

    def _rehearse(self, call: Call) -> list[Any]:
        """Try the op on one position, so that what it refuses is refused at this line. Gives the results' dtypes."""
        # One plan serves all floats, and only a large one can overflow a dtype.
        if self._dtypes is None or any(type(arg) is float and not abs(arg) < 128 for arg in call.args):
            shapes = (
                [length if dim is None else 1 for dim, length in zip(dims, tensor.shape, strict=True)]
                for dims, tensor in zip(self._space.inputs, call.tensors, strict=True)
            )
            make = torch.zeros if self.eager.may_fail else torch.ones
            with evaluating():
                pairs = zip(shapes, call.tensors, strict=True)
                result = call.run_on(make(shape, dtype=t.dtype, device=t.device) for shape, t in pairs)
            self._dtypes = [out if out is None else out.dtype for out in ([result] if self.eager.is_single else result)]
        return self._dtypes

    def _operands(self, call: Call) -> list[Node]:
        defers = any(map(is_deferred, call.tensors))
        pairs = zip(call.tensors, self.eager.inputs, strict=True)
        operands = [node_of(tensor, spec, defers) for tensor, spec in pairs]
        for place, node in enumerate(operands):
            # An operand that is yet to move is left alone, since attention may want it elsewhere.
            if (self._space.broadcasts(place) or node.is_deferred) and node.call is not lazy.MOVE and len(operands) > 1:
                policy.before_broadcast(node, self._space.spec.largest_shard)
        policy.before_use(operands, self.eager.rule.additive)
        return operands

    def _make_node(self, call: Call) -> Any:
        dtypes, (spec, _, layout) = self._rehearse(call), self.eager.outputs[self._space.main]  # type: ignore[misc]
        dtype, op = dtypes[self._space.main], call.op
        if op in _FILLS and not spec.partial:
            node: Node = Constant(_FILLS[op](*call.args[1:2]), spec, dtype, call.tensors[0].device)
        elif op is aten.copy_.default:
            source, dims = node_of(call.args[1], self.eager.inputs[1]), self._space.inputs[1]
            policy.before_buffering(source)
            node = views.rearranged(lazy.cast(source, dtype), views.inverse(dims, len(spec.shape)), spec)
        else:
            operands = self._operands(call)
            node = _simplified(call, operands, spec, dtype) or self._op(call, operands, spec, dtype)
        if self.eager.in_place:
            call.args[0]._shards.redefine(node)
            return call.args[0]
        if self.eager.is_single:
            return lazy.settled(node, layout)
        if reason := policy.reason_to_store(node):
            events.emit(events.STORED, node.size, reason)
            return self._collect(call, node)
        policy.protect(node)
        return tuple(
            output and lazy.tensor_of(self._picked(node, index, output[0], dtypes[index]), output[2])
            for index, output in enumerate(self.eager.outputs)
        )

    def _op(
        self, call: Call, operands: Sequence[Node], spec: ShardTensorSpec, dtype: torch.dtype, in_place: bool = False
    ) -> Op:
        op, writes_copy = call.op, self.eager.in_place and not in_place
        if writes_copy and (functional := variants.functional_op(op)) and len({t.dtype for t in call.tensors}) == 1:
            op, writes_copy = functional, False
        record = _record(call, op)
        dense = [self.eager.keeps_contiguity and not in_place and t.is_contiguous() for t in call.tensors]
        run = functools.partial(_run, record, dense if any(dense) else None, writes_copy)
        function = self.eager.limited(run, in_place)
        return Op(function, operands, self._space.inputs, spec, dtype, record, is_fusable=not in_place)

    def _picked(self, results: Node, index: int, spec: ShardTensorSpec, dtype: torch.dtype) -> Node:
        return Op(operator.itemgetter(index), [results], [self._space.outputs[index]], spec, dtype, is_fusable=True)

    def _run_in_blocks(self, call: Call) -> Any:
        """Compute the results now, without storing the operands."""
        dtype = self._rehearse(call)[self._space.main]
        if not self.eager.in_place:
            return self._collect(call, self._op(call, self._operands(call), self._space.spec, dtype))
        target, (spec, *specs) = call.tensors[0], self.eager.inputs
        with target._shards.writing(spec) as local:  # type: ignore[attr-defined]
            # A stored operand may share the target's memory, and no lazy one does any more.
            others = [
                node_of(tensor, each) if is_lazy(tensor) else leaf(owned(fetch(tensor, each), local), each)
                for tensor, each in zip(call.tensors[1:], specs, strict=True)
            ]
            node = self._op(call, [leaf(local, spec), *others], self._space.spec, dtype, in_place=True)
            self._agreed(call, node, lambda: list(map(id, each_block(node, node.size))))
        return target

    def _agreed(self, call: Call, node: Node, work: Callable[[], Any]) -> Any:
        prepare(node)
        with evaluating():
            return call.grid.agree(work) if self.eager.may_fail else work()

    def _collect(self, call: Call, node: Node) -> Any:
        results: list[Any] = [None] * len(self.eager.outputs)

        def gather_blocks() -> None:
            for box, blocks in each_block(node, self.size):
                for index, block in enumerate([blocks] if self.eager.is_single else blocks):
                    if block is not None and (output := self.eager.outputs[index]):
                        results[index] = self._added(results[index], index, output, box, block)

        self._agreed(call, node, gather_blocks)
        dtypes = self._rehearse(call)
        for index, output in enumerate(self.eager.outputs):
            if output and dtypes[index]:
                local = results[index]
                local = torch.zeros(output[0].local_shape, device=node.device) if local is None else local
                results[index] = self.eager.finished(index, local.to(dtypes[index]))
        return results[0] if self.eager.is_single else tuple(results)

    def _added(self, result: Tensor | None, index: int, output: Any, box: Box, block: Tensor) -> Tensor:
        """A result that lacks one of the op's dims is the sum of the blocks along it."""
        shape, dims = output[0].local_shape, self._space.outputs[index]
        is_summed = self._space.sums_into(index)
        if result is None and block.shape == shape:
            return block.to(accumulation_dtype(block.dtype)) if is_summed else block
        if result is None:
            dtype = accumulation_dtype(block.dtype) if is_summed else block.dtype
            result = strides.empty(shape, strides.order_of(output[2]), block, dtype)
            result = result.zero_() if is_summed else result
        place = narrowed(result, followed(box, dims, shape))
        (place.add_ if is_summed else place.copy_)(block)
        return result


class _Slot:
    """Stands for a tensor among an op's arguments."""


SLOT = _Slot()


def _record(call: Call, op: Any) -> Recorded:
    args, kwargs = call.substituted([SLOT] * len(call.tensors))  # type: ignore[list-item]
    return Recorded(op, tuple(args), kwargs, tuple(tensor.requires_grad for tensor in call.tensors))


def _filled(value: Any, blocks: Any) -> Any:
    if value is SLOT:
        return next(blocks)
    return [_filled(item, blocks) for item in value] if type(value) in (list, tuple) else value


def _run(call: Recorded, dense: Sequence[bool] | None, writes_copy: bool, *blocks: Tensor) -> Any:
    if dense:  # Some kernels, such as layer norm's backward, take it on trust that an operand is contiguous.
        blocks = tuple(block.contiguous() if is_dense else block for block, is_dense in zip(blocks, dense, strict=True))
    if writes_copy:
        blocks = (blocks[0].clone(), *blocks[1:])
    if not call.kwargs and call.args[: len(blocks)] == (SLOT,) * len(blocks):
        return call.op(*blocks, *call.args[len(blocks) :])
    following = iter(blocks)
    return call.op(*_filled(call.args, following), **{name: _filled(v, following) for name, v in call.kwargs.items()})


def _is_turn(call: Call) -> bool:
    """Whether the op works on a block of rows of a large tensor, and so stands for a loop over all of them."""
    first = call.tensors[0]
    return (
        isinstance(first, ShardTensor)
        and bool(first._shards.spec.window)
        and policy.is_worth_streaming(first._shards.root_size)
    )


def _changes_device(call: Call) -> bool:
    devices = {tensor.device for tensor in call.tensors if tensor.ndim}
    asked = call.kwargs.get("device")
    return len(devices) > 1 or bool(call.kwargs.get("pin_memory")) or (asked is not None and {asked} != devices)


def _simplified(call: Call, operands: Sequence[Node], spec: ShardTensorSpec, dtype: torch.dtype) -> Node | None:
    """A node for the call that computes nothing, if there is one."""
    if any(node.dtype != dtype for node in operands):
        return None
    if call.op in (aten.clone.default, aten._to_copy.default):
        return operands[0]
    if call.op is aten.cat.default:
        return views.joined(operands, (call.args[1] if len(call.args) > 1 else 0) % len(spec.shape), spec)
    if call.op is aten.add.Tensor and not call.kwargs and len(operands) == 2:
        first, second = operands
        if first.spec == second.spec == spec and first.is_open and second.is_open:
            return first.plus(second)
    return None


def defer_softmax(otherwise: Callable[[Call], Any], meta: Tensor, call: Call) -> Any:
    """A softmax across a cut waits for the product after it, with which it may be attention."""
    if not (any(map(is_deferred, call.tensors)) and all(isinstance(each, ShardTensor) for each in call.tensors)):
        return otherwise(call)
    spec = call.specs[-1].summed
    operands = [node_of(tensor, spec, defers_move=True) for tensor in call.tensors]
    return lazy.settled(_AcrossCuts(operands, spec, meta.dtype, _record(call, call.op)), meta.stride())


class _AcrossCuts(Collective):
    def compute(self) -> Tensor:
        for node in self.inputs:
            prepare(node)
        assert self.call
        return _run(self.call, None, False, *map(lazy.borrowed, self.inputs))._shards.fetch(self.spec)


def _rewritten(rewrite: Callable[[Call], Any], plan: Callable[[Call], Any], call: Call) -> Any:
    result = rewrite(call) if is_deferred(call.tensors[0]) else None
    return plan(call) if result is None else result


def with_streaming(call: Call, plan: Callable[[Call], Any], meta: Any) -> Callable[[Call], Any]:
    if isinstance(plan, AlignedPlan):
        plan = StreamedPlan(call, plan) if can_stream(call, plan) else plan
    elif call.op in _SOFTMAXES:
        plan = functools.partial(defer_softmax, plan, meta)
    return functools.partial(_rewritten, rewrite, plan) if (rewrite := registry.rewrites.get(call.op)) else plan

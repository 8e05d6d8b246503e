"""``verify``: run a model sharded and unsharded, and find where the two first differ."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardtensor._base import random_state
from shardtensor._base.trees import map_leaves, named_tensors
from shardtensor._domain.block import domain_parallel
from shardtensor._domain.outline import Dims
from shardtensor._domain.scatter import materialize, scatter_sample
from shardtensor._job.launcher import launch
from shardtensor._job.startup import _mesh_shape, init_meshes
from shardtensor._layout.grid import Grid
from shardtensor._tools.differences import explain, magnitude, relative_error
from shardtensor._tools.recording import Name, Place, Recording, Source, copy_of
from shardtensor._tools.workload import Step, call_model, differentiable_outputs
from shardtensor._training.modules import prepare, sync_module_over_mesh

#: By bytes per number. Double precision gets no less, as models often compute parts in float32.
_TOLERANCES = {1: 0.25, 2: 5e-2, 4: 1e-3, 8: 1e-5}
#: A gradient that is zero on paper holds only rounding errors, so none is judged on less than this part of the largest.
_SMALLEST_SCALE = 1e-2


@dataclass(frozen=True, repr=False)
class Verification:
    """The result of :func:`verify`. It is true if the two runs agree. Print it for a report."""

    ok: bool
    #: The largest difference in any output or gradient, as a fraction of that tensor's largest value.
    error: float
    #: If they part: "forward" or "backward", and the first module, op and ``file:line`` at which they do.
    phase: str | None = None
    module: str | None = None
    op: str | None = None
    line: str | None = None
    detail: str = ""

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.ok:
            return f"The sharded and unsharded runs agree on {self.detail}, to {self.error:.1e}."
        place = f", at {self.op} in {self.module}\n  at {self.line}" if self.op else ""
        return f"The sharded and unsharded runs part in {self.phase}{place}\n{self.detail}"


def verify(
    model: nn.Module,
    sample: Any,
    dims: Dims,
    *,
    ranks: int | tuple[int, int] | DeviceMesh = 4,
    backward: bool = True,
    step: Step | None = None,
    tolerance: float | None = None,
) -> Verification:
    """Run copies of a model sharded and unsharded, and name the first module and op at which they differ.

    Use a small sample: each rank also runs the whole of it, and after a mismatch keeps every intermediate value.

    Args:
        sample, dims: As for :func:`scatter_sample`.
        ranks: How many local ranks to :func:`launch`, or ``(rows, cols)``. Inside a job, pass the mesh, on all its
            ranks; the model and sample of its first rank are used.
        backward: Also compare the gradients of the parameters, and of inputs that require one.
        step: ``step(model, sample)`` runs the model and returns its outputs. The default is ``model(**sample)``.
        tolerance: The largest difference allowed, as a fraction of a tensor's largest value. The default is
            1e-5 for float64, 1e-3 for float32 and 5e-2 for half types.
    """
    job = _Job(model, sample, dims, backward, step or call_model, tolerance)
    if isinstance(ranks, DeviceMesh):
        return job.check(ranks)
    return launch(functools.partial(job.check_on_new_mesh, ranks), math.prod(_mesh_shape(ranks)))[0]


class _Run(NamedTuple):
    outputs: dict[str, Tensor]
    gradients: dict[Source, Tensor]
    recording: Recording


class _Job(NamedTuple):
    model: nn.Module
    sample: Any
    dims: Dims
    backward: bool
    step: Step
    tolerance: float | None

    def check_on_new_mesh(self, ranks: int | tuple[int, int]) -> Verification:
        return self.check(init_meshes(ranks).domain)

    def check(self, mesh: DeviceMesh) -> Verification:
        grid = Grid.of(mesh)
        # The verdict comes from runs that nothing has looked into. Only a mismatch is worth recording.
        verdicts = grid.all_objects(self._judge(*self._run_both(grid, record=False)))
        if all(verdicts):
            return max(verdicts, key=lambda verdict: verdict.error)
        verdict = min((verdict for verdict in verdicts if not verdict), key=lambda found: found.phase != "forward")
        search = self._first_value if verdict.phase == "forward" else self._first_gradient
        partings = [found for found in grid.all_objects(search(*self._run_both(grid, record=True))) if found]
        if not partings:
            return verdict
        _, (module, op, line), detail = min(partings)
        return replace(verdict, module=module, op=op, line=line, detail=f"{detail}\nIn the end,{verdict.detail[1:]}")

    def _run_both(self, grid: Grid, record: bool) -> tuple[_Run, _Run]:
        models = [sync_module_over_mesh(copy.deepcopy(self.model).to(grid.device), grid.mesh) for _ in range(2)]
        samples = [scatter_sample(self.sample, grid.global_ranks[0], grid.mesh, self.dims) for _ in range(2)]
        plain = map_leaves(
            lambda _, leaf: leaf.detach().requires_grad_(leaf.requires_grad) if isinstance(leaf, Tensor) else leaf,
            materialize(samples[1]),
        )
        state = random_state.capture(grid.device)
        grid.ledger.takes_operands = False
        try:
            expected = self._run(models[1], plain, record)
            with domain_parallel(grid.mesh, serial_rng=True):
                return self._run(prepare(models[0], grid.mesh), samples[0], record), expected
        finally:
            grid.ledger.takes_operands = True
            random_state.restore(state, grid.device)

    def _run(self, model: nn.Module, sample: Any, record: bool) -> _Run:
        leaves = {f"input {name}": tensor for name, tensor in named_tensors(sample).items()}
        leaves |= {f"parameter {name}": parameter for name, parameter in model.named_parameters()}
        recording = Recording(model, leaves)
        random_state.seed_all(0, 0)
        with torch.set_grad_enabled(self.backward), recording.running() if record else nullcontext():
            result = self.step(model, sample)
        values = {name: copy_of(output) for name, output in named_tensors(result).items()}
        if not values:
            raise ValueError(f"The model returned no tensor to compare, but {type(result).__name__}.")
        if self.backward:
            outputs = differentiable_outputs(result)
            # Each element gets its own weight, so that a gradient in the wrong place shows.
            weights = (torch.arange(out.numel(), device=out.device).cos().view(out.shape) for out in outputs)
            torch.autograd.backward(
                outputs, [weight.to(out.dtype) for weight, out in zip(weights, outputs, strict=True)]
            )
        return _Run(values, {name: copy_of(t.grad) for name, t in leaves.items() if t.grad is not None}, recording)

    def _differs(self, actual: Tensor | None, expected: Tensor | None, smallest_scale: float = 0.0) -> bool:
        present = next(tensor for tensor in (expected, actual) if tensor is not None)
        default = _TOLERANCES[present.itemsize // (1 + present.is_complex())]
        return relative_error(actual, expected, smallest_scale) > (
            default if self.tolerance is None else self.tolerance
        )

    def _judge(self, actual: _Run, expected: _Run) -> Verification:
        worst = 0.0
        phases: Sequence[tuple[str, str, Mapping[Any, Tensor], Mapping[Any, Tensor], float]] = (
            ("forward", "output", actual.outputs, expected.outputs, 0.0),
            ("backward", "the gradient of", actual.gradients, expected.gradients, _gradient_floor(expected)),
        )
        for phase, kind, ours, theirs, floor in phases:
            pairs = {name: (ours.get(name), theirs.get(name)) for name in {**theirs, **ours}}
            worst = max([worst, *(relative_error(*pair, floor) for pair in pairs.values())])
            for name, pair in pairs.items():
                if self._differs(*pair, floor):
                    return Verification(False, worst, phase, detail=explain(f"{kind} {name}".strip(), *pair))
        counts = ((len(expected.outputs), "output"), (len(expected.gradients), "gradient"))
        return Verification(True, worst, detail=" and ".join(f"{n} {noun}{'s' * (n != 1)}" for n, noun in counts))

    def _first_value(self, actual: _Run, expected: _Run) -> tuple[int, Place, str] | None:
        for order, (name, value) in enumerate(actual.recording.values.items()):
            reference = expected.recording.values.get(name)
            if _is_shared(name, actual, expected) and self._differs(value, reference):
                return order, name.place, explain("its result", value, reference)
        return None

    def _first_gradient(self, actual: _Run, expected: _Run) -> tuple[int, Place, str] | None:
        """A gradient is complete once backward has been through the tensor's first reader."""
        ours, theirs = (run.gradients | run.recording.gradients for run in (actual, expected))
        floor = _gradient_floor(expected)
        for order, (source, readers) in enumerate(reversed(actual.recording.readers.items())):
            pair = ours.get(source), theirs.get(source)
            if isinstance(source, str):
                what, scale, is_known = source, floor, source in ours or source in theirs
            else:
                what, scale = f"the result of {source.place.op} at {source.place.line}", 0.0
                is_known = source in theirs and _is_shared(source, actual, expected)
            if is_known and self._differs(*pair, scale):
                others = (
                    f"\n  It is also read by {place.op} in {place.module}, at {place.line}" for place in readers[1:]
                )
                return order, readers[0], explain(f"the gradient of {what}", *pair) + "".join(others)
        return None


def _gradient_floor(run: _Run) -> float:
    return _SMALLEST_SCALE * max(map(magnitude, run.gradients.values()), default=0.0)


def _is_shared(name: Name, actual: _Run, expected: _Run) -> bool:
    """Whether both runs made this call alike. An adapter may split a loop of the model's in another way."""
    ours, theirs = actual.recording, expected.recording
    if name not in ours.values or name not in theirs.values or ours.calls[name.place] != theirs.calls[name.place]:
        return False
    return name.place not in ours.adapted or ours.values[name].shape == theirs.values[name].shape

"""``plan``: one rank's memory and traffic, from a run with no data and no peers."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.overrides import TorchFunctionMode

from shardtensor._base import context as _context
from shardtensor._base import events as _events
from shardtensor._base.errors import format_bytes
from shardtensor._base.planning import planning
from shardtensor._base.trees import map_leaves, named_tensors
from shardtensor._domain.outline import Dims
from shardtensor._domain.scatter import scatter_sample
from shardtensor._job.startup import _mesh_shape
from shardtensor._layout.block import Block, entered, first_guess
from shardtensor._layout.grid import Grid
from shardtensor._tensor.gradients import watch_parameters
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._tools.caches import forgetting_cached_tensors
from shardtensor._tools.repeats import Repeats
from shardtensor._tools.simulation import Simulation
from shardtensor._tools.tables import table
from shardtensor._tools.workload import Step, call_model, differentiable_outputs
from shardtensor._torch import fakes
from shardtensor._torch.tracing import outside_tracing

_LISTED = 10
_SMALL = 2**16
#: ``longest_input`` stops when it knows the length to this fraction.
_PRECISION = 0.01
_FIRST_TRY, _LONGEST_TRY = 256, 2**31


class NothingFits(ValueError):
    """Not even the shortest input fits in the memory."""


class Allocation(NamedTuple):
    #: The size and shape of the largest tensor that the op made on this line, as one rank holds it.
    bytes: int
    tensor: str
    op: str
    #: ``file:line in function``.
    line: str
    #: All that it made and that is still held at the peak.
    bytes_at_peak: int


@dataclass(frozen=True, repr=False)
class Plan:
    """A prediction for the busiest rank, in bytes. Print it for a report."""

    length: int
    mesh: tuple[int, ...]
    #: The most tensor memory in use at once, weights and inputs included.
    peak: int
    #: Parameters and buffers.
    weights: int
    #: This rank's part of the sample.
    inputs: int
    sent: int
    collectives: int
    #: Named tuples ``(bytes, tensor, op, line, bytes_at_peak)`` for the largest tensors, one per line and op.
    largest: tuple[Allocation, ...]
    #: Lines that read a flag or a float, and the value that they were given.
    guesses: dict[str, Any]
    #: The part of the model that runs at the peak, by its attribute's name.
    stage: str = ""

    def __repr__(self) -> str:
        rows = (
            (format_bytes(row.bytes), format_bytes(row.bytes_at_peak), row.tensor, row.op, row.line.rpartition("/")[2])
            for row in self.largest
        )
        return "\n".join(
            [
                f"Predicted for length {self.length:,} on a {' x '.join(map(str, self.mesh))} mesh, on each rank:",
                f"  peak memory  {format_bytes(self.peak)}, of which weights {format_bytes(self.weights)} "
                f"and inputs {format_bytes(self.inputs)}",
                f"  sent         {format_bytes(self.sent)} in {self.collectives:,} collectives",
                table(("Largest", "At peak", "Tensor", "Op", "Line"), rows, numbers=(0, 1)),
                *(f"Guessed {value} at {line}" for line, value in self.guesses.items()),
            ]
        )


def plan(
    model: nn.Module,
    sample: Callable[[int], Any],
    dims: Dims,
    *,
    length: int,
    ranks: int | tuple[int, int],
    backward: bool = False,
    step: Step | None = None,
    assume: Mapping[str, Any] | None = None,
) -> Plan:
    """Predict a model's peak memory and traffic on a mesh, in one CPU process that has no process group.

    Args:
        model: It is not changed, and needs no weights: build it under ``with torch.device("meta"):``.
        sample: Makes a sample of a given length. Its tensors take no memory.
        dims: As for :func:`scatter_sample`.
        ranks: As ``domain_size`` for :func:`init_meshes`.
        backward: Record gradients, and run backward from every output that has one.
        step: ``step(model, sample)`` runs the model and returns its outputs. The default is ``model(**sample)``.
        assume: For a line that needs values, such as ``{"model.py:212": 64}``: the number that it reads, or the
            length that ``nonzero``, ``unique`` or a mask gives there. It may be a function of the length.
    """
    if dist.is_initialized():
        raise RuntimeError("plan needs a process without a process group. Call it before init_meshes, or on its own.")
    if not isinstance(length, int) or length < 1:
        raise ValueError(f"length must be a whole number, 1 or more, not {length!r}.")
    if not callable(sample):
        raise TypeError(
            f"sample must be a function that makes a sample of a given length, not {type(sample).__name__}."
        )
    shape = _mesh_shape(ranks)
    assumed = {line: value(length) if callable(value) else value for line, value in (assume or {}).items()}
    job = _Job(model, functools.partial(sample, length), dims, backward, step or call_model, assumed)
    # The first rank has the largest pieces, but is on the diagonal, where a transpose costs nothing.
    busiest = range(min(len(shape), math.prod(shape)))
    are_pieces_alike = length >= max(shape) / _PRECISION
    plans = [job.simulate(length, shape, rank) for rank in (busiest[-1:] if are_pieces_alike else busiest)]
    return replace(max(plans, key=lambda found: found.peak), sent=max(found.sent for found in plans))


def longest_input(
    model: nn.Module,
    sample: Callable[[int], Any],
    dims: Dims,
    *,
    memory: float,
    ranks: int | tuple[int, int],
    **options: Any,
) -> Plan:
    """The plan for the longest sample, to within 1%, whose peak is at most ``memory`` bytes on each rank.

    The other arguments are those of :func:`plan`. It raises ``ValueError`` if no length fits.
    """
    fits, too_long, length = None, math.inf, _FIRST_TRY
    tried: list[Plan] = []
    while True:
        tried.append(found := plan(model, sample, dims, length=length, ranks=ranks, **options))
        fits, too_long = (found, too_long) if found.peak <= memory else (fits, length)
        if found.weights >= memory or too_long == 1:
            raise NothingFits(f"No length fits in {format_bytes(memory)}: weights take {format_bytes(found.weights)}.")
        shortest = fits.length if fits else 0
        if fits and (too_long <= max(shortest + 1, shortest * (1 + _PRECISION)) or shortest >= _LONGEST_TRY):
            return fits
        # Aim just past the limit, at the side that is less well known, so that the two sides close in.
        aim = _extrapolate(tried, memory) * (1 + _PRECISION * (0.4 if found is fits else -0.4))
        is_useful = shortest < int(aim) < too_long and (len(tried) < 8 or too_long == math.inf)
        length = int(aim if is_useful else min((shortest + too_long) / 2, 2 * shortest or math.inf))


def _extrapolate(tried: list[Plan], memory: float) -> float:
    """Where the peak would reach ``memory``, if it grew as a power of the length."""
    last, power = tried[-1], 2.0
    growth = [max(found.peak - found.weights, 1) for found in tried[-2:]]
    if len(tried) > 1:
        power = max(0.5, math.log(growth[1] / growth[0]) / math.log(last.length / tried[-2].length))
    return last.length * min(((memory - last.weights) / growth[-1]) ** (1 / power), 256)


def _without_data(tensor: Any) -> Any:
    if not isinstance(tensor, Tensor):
        return tensor
    fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(fake, tensor.requires_grad)
    return fake.requires_grad_(tensor.requires_grad)


class _CopiesWithoutData(TorchFunctionMode):
    """For large tensors that a model holds inside other objects, as a moving average of its weights does."""

    def __init__(self) -> None:
        super().__init__()
        self._faking = fakes.present_mode()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and (args[0].is_meta or args[0].nbytes >= _SMALL):
            with self._faking:
                return _without_data(args[0])
        return func(*args, **(kwargs or {}))


def _copy_of(model: nn.Module, copies: dict[int, Any]) -> nn.Module:
    def relinked(value: Any) -> Any:
        return weakref.ref(copies[id(value())]) if type(value) is weakref.ref and id(value()) in copies else value

    with _CopiesWithoutData(), outside_tracing():  # A generator, for one, needs its real state.
        copied = copy.deepcopy(model, copies)
    # FairScale's checkpoints replace `forward` by a call on a weak reference, which would lead back to the original.
    for module in copied.modules():
        if isinstance(forward := vars(module).get("forward"), functools.partial):
            module.forward = functools.partial(forward.func, *map(relinked, forward.args), **forward.keywords)
    return copied


def _pieces(tree: Any) -> list[Tensor]:
    """This rank's memory behind each tensor. A deferred one is computed, as it would be on first use."""
    tensors = named_tensors(tree).values()
    return [tensor._shards.root.read() if isinstance(tensor, ShardTensor) else tensor for tensor in tensors]


class _Job(NamedTuple):
    model: nn.Module
    sample: Callable[[], Any]
    dims: Dims
    backward: bool
    step: Step
    assumed: Mapping[str, Any]

    def simulate(self, length: int, shape: tuple[int, ...], rank: int) -> Plan:
        with fakes.fake_world(rank, math.prod(shape)):
            grid = Grid.of(init_device_mesh("cpu", shape, mesh_dim_names=("row", "col")[: len(shape)]))
            assert grid.device and grid.group_order  # They are cached, and cannot be worked out from fake tensors.
            with forgetting_cached_tensors(), fakes.fake_tensors(), torch.compiler.set_stance("force_eager"):
                return self._run(length, grid)

    def _run(self, length: int, grid: Grid) -> Plan:
        attributes = (value for module in self.model.modules() for value in vars(module).values())
        state = itertools.chain(self.model.parameters(), self.model.buffers(), attributes)
        originals = {id(tensor): tensor for tensor in state if isinstance(tensor, Tensor)}
        copies = {key: _without_data(tensor) for key, tensor in originals.items()}
        model = _copy_of(self.model, dict(copies))
        # As `prepare` does, but for sending the weights round, which would take longer than the model.
        _context.set_up()
        watch_parameters(model)
        simulation = Simulation(self.assumed)
        values = simulation.values
        for key, original in originals.items():
            values.copy(original, copies[key])
        Repeats(model, simulation)
        with simulation, planning(simulation.supplied_length):
            with values.noting():
                whole = self.sample()
            sample = map_leaves(lambda _, leaf: _without_data(leaf), whole)
            sample = scatter_sample(sample, grid.rank, grid.mesh, self.dims)
            for source, target in zip(named_tensors(whole).values(), named_tensors(sample).values(), strict=True):
                values.copy(source, target)

        weights, inputs = simulation.count(copies.values()), simulation.count(_pieces(sample))
        simulation.start_counting()
        block, listening = Block(grid, values.mode, first_guess(grid)), _events.listening(simulation.note_event)
        try:
            with listening, simulation, planning(simulation.supplied_length), values.noting(), entered(block):
                self._step(model, sample)
        except Exception as error:
            for line, value in simulation.guesses.items():
                error.add_note(f"plan guessed {value} at {line}. If that is wrong, supply the value with assume=.")
            raise
        held = simulation.held_at_peak
        rows = (Allocation(*made, site.op, site.place, held[site]) for site, made in simulation.largest.items())
        largest = tuple(sorted(rows, key=lambda row: (-row.bytes, -row.bytes_at_peak))[:_LISTED])
        totals = simulation.peak, weights, inputs, simulation.sent, simulation.collectives
        return Plan(length, grid.shape, *totals, largest, simulation.guesses, simulation.stage_at_peak)

    def _step(self, model: nn.Module, sample: Any) -> None:
        with torch.set_grad_enabled(self.backward):
            result = self.step(model, sample)
        with _context.local_work():
            _pieces(result)
        if self.backward:
            outputs = differentiable_outputs(result)
            torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])

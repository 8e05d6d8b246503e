"""Ranks that hold different plain values, or take different steps, all stop and name the line."""

import contextlib
import random
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import shardtensor as st
from shardtensor._collectives import ledger
from tests.samples import assert_works, collectives, scattered
from tests.tools.jobs import environment, free_port, marked

# A GPU reads the checks later, as `as_on_a_gpu` shows.
pytestmark = pytest.mark.cpu


def refusals(ranks, body, shape=(3,), as_on_a_gpu=False):
    """The messages of the error that ``body`` must raise on every rank, after which the mesh must still work."""

    def run(mesh):
        later = mock.patch.object(ledger, "is_on_host", lambda _: False) if as_on_a_gpu else contextlib.nullcontext()
        with later, pytest.raises(st.ShardingError) as error:
            body(mesh)
        assert_works(mesh)
        return str(error.value)

    return ranks.run(run, shape)


def test_a_block_shares_all_three_generators(ranks):
    def body(mesh):
        with st.domain_parallel(mesh):
            return random.random(), np.random.normal(), torch.rand(()).item()

    assert len(set(ranks.run(body, (2, 2)))) == 1


def test_replicas_still_draw_different_numbers(ranks):
    def body(mesh):
        with st.domain_parallel(mesh["col"]):
            return random.random(), np.random.normal(), torch.rand(()).item()

    draws = ranks.run(body, (2, 2))
    assert draws[0] == draws[1] and draws[2] == draws[3]
    assert all(ours != theirs for ours, theirs in zip(draws[0], draws[2], strict=True))


def test_verify_gives_both_runs_the_same_python_and_numpy_numbers(ranks):
    class Jitter(nn.Module):
        def forward(self, x):
            return x * random.random() + torch.from_numpy(np.random.rand(2))

    def body(mesh):
        return bool(st.verify(Jitter(), {"x": torch.ones(5, 2)}, {"x": (0,)}, ranks=mesh, backward=False))

    assert all(ranks.run(body, (2,)))


def ramp(length=8):
    return torch.linspace(1, 2, length)


DIFFERENT = {
    "noise": lambda odd: torch.rand(8),
    "order": lambda odd: ramp().flip(0) if odd else ramp(),
    "scale": lambda odd: ramp() * (1.01 if odd else 1),
    "sign": lambda odd: torch.tensor(-1.0 if odd else 1.0),
    "number": lambda odd: 0.5 + odd,
    "mask": lambda odd: torch.arange(8) != odd,
    "infinite mask": lambda odd: torch.zeros(8).masked_fill(torch.arange(8) == odd, -torch.inf),
    "nan": lambda odd: ramp() * (torch.nan if odd else 1),
    "half": lambda odd: torch.randn(8).bfloat16(),
    "one of many integers": lambda odd: (torch.arange(80_000) + (torch.arange(80_000) == 777) * odd).view(-1, 1, 8),
    "large and shifted": lambda odd: torch.arange(160_000.0).sin().roll(int(odd)).view(-1, 1, 8),
}


@pytest.mark.parametrize("kind", DIFFERENT)
def test_a_plain_operand_that_differs_is_named(ranks, kind):
    def body(mesh):
        x = scattered(mesh, 2, 8, dims=(0,)) + 1.5
        y = x * DIFFERENT[kind](dist.get_rank() == 1)  # the operand
        (y + ramp()).sum().item()

    for message in refusals(ranks, body):
        assert message.startswith("A plain value differs between rank 0 and rank")
        assert f"{marked('the operand')} in body" in message.splitlines()[1]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_rounding_is_no_fault(ranks, dtype):
    def body(mesh):
        weight = torch.arange(64.0).sin().to(dtype)
        weight = weight + weight * torch.finfo(dtype).eps * torch.randint(-1, 2, (64,))
        x = scattered(mesh, 5, 64, dims=(0,), dtype=dtype)
        for _ in range(1100):  # more than a ledger keeps
            y = x * weight
        return (y / (1 + 1e-7 * dist.get_rank()) + 1e-9 * torch.randn(64)).sum().item()

    assert len(set(ranks.run(body, (3,)))) == 1


def test_an_operand_is_remembered_however_many_follow(ranks):
    def body(mesh):
        x = scattered(mesh, 5, 8, dims=(0,)) * torch.rand(8)  # long ago
        for _ in range(1100):
            x = x * 1.0
        x.sum()

    assert all(marked("long ago") in message for message in refusals(ranks, body))


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize("read", ["item", "tolist", "materialize", "full_tensor", "block", "backward"])
def test_no_way_of_reading_gives_the_wrong_value(ranks, read, as_on_a_gpu):
    def body(mesh):
        x, layer = scattered(mesh, 5, 3, dims=(0,)), nn.Linear(3, 2)
        with st.domain_parallel(mesh) if read == "block" else contextlib.nullcontext():
            y = layer(x)  # not prepared
        reads = {"item": lambda: y.sum().item(), "materialize": lambda: st.materialize(y, 0), "block": lambda: None}
        reads |= {"tolist": y.tolist, "full_tensor": y.full_tensor, "backward": lambda: y.sum().backward()}
        reads[read]()

    assert all(marked("not prepared") in message for message in refusals(ranks, body, as_on_a_gpu=as_on_a_gpu))


def test_on_an_accelerator_ops_do_not_wait_for_the_check(ranks):
    def body(mesh):
        x = scattered(mesh, 1, 5, 5, 2)
        with mock.patch.object(ledger, "is_on_host", lambda _: False):
            total = torch.einsum("bikd,bjkd->bijd", x * ramp(2), x).sum()
            waiting = len(ledger.unread)
            total.item()
        return waiting, len(ledger.unread)

    assert ranks.run(body, (2, 2)) == [(2, 0)] * 4


def test_a_weight_changed_through_data_is_noticed(ranks):
    def body(mesh):
        x, layer = scattered(mesh, 5, 3, dims=(0,)), st.prepare(nn.Linear(3, 2), mesh)
        layer(x).sum()
        layer.weight.data += dist.get_rank()
        layer(x).sum()  # changed

    assert all(marked("changed") in message for message in refusals(ranks, body))


def test_plain_inputs_of_a_compiled_graph_are_compared(ranks):
    def body(mesh):
        torch.compile(nn.Linear(3, 2), backend="aot_eager", fullgraph=True)(scattered(mesh, 5, 3, dims=(0,))).sum()

    assert all("in a compiled graph" in message for message in refusals(ranks, body, (2,)))


def test_different_gradients_of_a_gathered_tensor_are_noticed(ranks):
    def body(mesh):
        x = scattered(mesh, 5, 3, dims=(0,)).requires_grad_()
        (x.full_tensor() * torch.rand(3)).sum().backward()
        st.materialize(x.grad)

    assert all("the gradient of a gathered tensor" in message for message in refusals(ranks, body))


def test_a_scalar_made_with_different_values_is_noticed_when_it_is_used(ranks):
    def body(mesh):
        x = scattered(mesh, 5, 3, dims=(0,))
        scale = x.sum() * torch.rand(()) + 1
        (x * scale).sum()  # the use

    assert all(marked("the use") in message for message in refusals(ranks, body))


def test_one_rank_may_work_alone_on_reduced_values_and_targets_may_be_uninitialised(ranks):
    def body(mesh):
        x = scattered(mesh, 5, 3, dims=(0,))
        loss = x.sum()
        if dist.get_rank() == 0:
            assert (loss.float().detach() / torch.tensor(2.0) * 2.0).item() == pytest.approx(loss.item())
            repr(x.contiguous())
        copy = torch.randn(5, 3).copy_(x.type_as(torch.randn(1)))
        assert_close((x * loss).sum().item(), (copy * loss.item()).sum().item(), rtol=1e-4, atol=1e-4)

    ranks.run(body, (3,))


@pytest.mark.parametrize("length", [5, 500])
def test_ranks_that_use_different_tensors_on_one_line_stop(ranks, length):
    def body(mesh):
        sample = {"a": torch.ones(5, 2), "b": torch.ones(length, 2)}
        sample = st.scatter_sample(sample, 0, mesh, dict.fromkeys(sample, (0,)))
        for key in sorted(sample, reverse=dist.get_rank() == 1):
            st.materialize(sample[key].exp())  # in another order

    for message in refusals(ranks, body):
        assert message.startswith("The ranks have taken different branches") and marked("in another order") in message


def test_a_write_on_one_rank_alone_is_noticed(ranks):
    def body(mesh):
        x = scattered(mesh, 5, 3, dims=(0,))
        view = x[:, 0]
        if dist.get_rank() == 1:
            x[:, :2].zero_()
        view.sum()

    assert all("different tensors" in message for message in refusals(ranks, body))


def test_a_rank_that_logs_alone_is_named_beside_the_others(ranks):
    def body(mesh):
        x = scattered(mesh, 1, 40, 40, 8)
        if dist.get_rank() == 0:
            x.mean().item()  # the log
        torch.einsum("bikd,bjkd->bijd", x, x).sum()  # the work

    [message] = set(refusals(ranks, body, (2, 2)))
    _, alone, others, _ = message.splitlines()
    assert alone.startswith("  rank 0: mean") and marked("the log") in alone
    assert others.startswith("  ranks 1-3: ") and marked("the work") in others


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_a_skipped_batch_stops_all_ranks(ranks, as_on_a_gpu):
    def body(mesh):
        batches = [scattered(mesh, 5, 3, dims=(0,)) for _ in range(2)]
        for number, batch in enumerate(batches):
            with contextlib.suppress(torch.OutOfMemoryError):
                if (number, dist.get_rank()) == (0, 2):
                    raise torch.OutOfMemoryError
                batch.square().mean().item()  # the step

    assert all(marked("the step") in message for message in refusals(ranks, body, as_on_a_gpu=as_on_a_gpu))


class Atomics(torch.autograd.Function):
    """Its gradient is rounded differently on each rank."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad + 1e-7 * torch.randn_like(grad)


class TrunkAndHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.trunk, self.head = (nn.Linear(3, 3) for _ in range(3))

    def forward(self, x):
        pooled = st.materialize((self.trunk(x) * Atomics.apply(self.before(torch.ones(3)))).mean(0))
        # The first column has no gradient on paper, so Adam follows the noise.
        return Atomics.apply(self.head(pooled))[1:].sum()


@pytest.mark.parametrize("setup", ["plain", "hook", "ddp", "fsdp"])
def test_weights_that_only_plain_ops_use_stay_equal_to_the_bit(ranks, setup):
    def body(mesh):
        domain, data = mesh["col"], mesh["row"]
        model = st.prepare(TrunkAndHead(), domain)
        if setup == "hook":
            model.before.weight.register_hook(lambda grad: None)
        if setup == "ddp":
            model = DistributedDataParallel(model, process_group=data.get_group(), bucket_cap_mb=1e-6)
        for part in (model.before, model.head, model) if setup == "fsdp" else ():
            fully_shard(part, mesh=data)
        optimiser = torch.optim.Adam(model.parameters(), 0.1)
        x = st.scatter_sample({"x": torch.randn(5, 3)}, int(domain.mesh[0]), domain, {"x": (0,)})["x"]
        for _ in range(3):
            optimiser.zero_grad()
            model(x).backward()
            optimiser.step()
        return [(each.to_local() if setup == "fsdp" else each).tolist() for each in model.parameters()]

    weights = ranks.run(body, (2, 2))
    assert weights[0] == weights[1] and weights[2] == weights[3]


def test_a_pass_that_one_rank_runs_alone_leaves_no_trace(ranks):
    def body(mesh):
        x, weight = scattered(mesh, 4, 3, dims=(0,)).fill_(1), torch.ones(3, requires_grad=True)
        alone = x.sum().detach().requires_grad_()
        if dist.get_rank() == 0:
            (alone * 2).backward()
        st.materialize(x * weight).sum().backward()
        return weight.grad.tolist()

    assert ranks.run(body, (2,)) == [[4, 4, 4]] * 2


def test_gradients_that_are_equal_already_are_not_sent(ranks):
    def body(mesh):
        layer, x = st.prepare(nn.Linear(100, 3), mesh), scattered(mesh, 5, 3, dims=(0,))
        loss = (x * layer(torch.ones(100))).sum()
        with collectives() as sent:
            loss.backward()
        return sum(sent)

    assert ranks.run(body, (2,)) == [3 * 4] * 2


def test_separately_started_ranks_agree_on_hashes_and_notice_the_order_of_a_set():
    job = environment(WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port(), SHARDTENSOR_TIMEOUT="100")
    script = Path(__file__).with_name("unforked_job.py")
    processes = [
        subprocess.Popen(
            [sys.executable, script],
            env=job | {"RANK": rank, "PYTHONHASHSEED": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        first, second = (process.communicate(timeout=150)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert first == second
    assert first.startswith("total ") and "different branches" in first and marked("over a set", script) in first

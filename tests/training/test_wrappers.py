"""FSDP2 and DDP around sharded samples, against one process."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy
from torch.testing import assert_close

import shardtensor as st
from tests.samples import collectives
from tests.training.setups import (
    WRAPPERS,
    Job,
    Model,
    assert_same_weights,
    build,
    fsdp,
    gradients_of,
    one_process,
    sample,
    sgd,
    shard_table,
    whole,
)

FSDP, DDP = list(WRAPPERS)[:2], list(WRAPPERS)[2:]


def backward(model, job, number=0):
    model(**job.scatter(sample(number + job.replica))).backward()


@pytest.mark.parametrize("shape", [(2, 2), (1, 2, 2), (2, 3)], ids=str)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_ten_sgd_steps_follow_one_process(ranks, wrapper, shape):
    def body(mesh):
        job = Job(mesh)
        model = WRAPPERS[wrapper](build(), job)
        optimiser, losses = sgd(model.parameters()), []
        for step in range(10):
            loss = model(**job.scatter(sample(step * job.replicas + job.replica)))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(st.materialize(loss.detach()))
        expected, weights = one_process(10, job.replicas)
        assert_close(torch.stack(losses), expected[job.replica :: job.replicas])
        assert_same_weights(model, weights)

    ranks.run(body, shape)


class Scale(torch.autograd.Function):
    """Its weight meets no sharded tensor under dispatch, as with a custom kernel."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight.detach())
        return x * weight.detach()

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).sum((0, 1, 2))


class WithKernel(Model):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(3))
        self.head.register_forward_hook(lambda _, __, logits: Scale.apply(logits, self.scale))


@pytest.mark.parametrize("prepare_first", [False, True])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_prepare_may_come_before_or_after_the_wrapper(ranks, wrapper, prepare_first):
    def body(mesh):
        job, model = Job(mesh), build(WithKernel)
        model = WRAPPERS[wrapper](st.prepare(model, job.domain) if prepare_first else model, job)
        inputs = sample(job.replica)
        with st.domain_parallel(job.domain):
            (model if prepare_first else st.prepare(model, job.domain))(**job.scatter(inputs)).backward()
        assert_same_weights(model, gradients_of([0, 1], build(WithKernel)), gradients=True)

    ranks.run(body, (2, 2))


@contextlib.contextmanager
def no_sync(model):
    if hasattr(model, "no_sync"):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


class Pointwise(nn.Module):
    """Its backward needs no communication but for the parameters."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.Linear(4, 4)) for _ in "abc")

    def forward(self, tokens, target):
        z = (target[..., None] + torch.arange(4)).float().sin()
        for block in self.blocks:
            z = block(z)
        return z.float().square().mean()


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("wrapper", "sums"), list(zip(WRAPPERS, [3, 0, 1, 0], strict=True)))
def test_the_domain_sums_once_for_each_of_the_wrappers_buckets_and_never_under_no_sync(ranks, wrapper, sums, autocast):
    def body(mesh):
        job = Job(mesh)
        model = WRAPPERS[wrapper](build(Pointwise, torch.float32), job)
        for number, scope, expected in [(0, no_sync(model), 0), (2, contextlib.nullcontext(), sums)]:
            with scope:
                with torch.autocast(job.domain.device_type, torch.bfloat16, enabled=autocast):
                    loss = model(**job.scatter(sample(number + job.replica)))
                with collectives() as sent:
                    (loss / 2).backward()
            assert len(sent) == expected
        with torch.autocast(job.domain.device_type, torch.bfloat16, enabled=autocast):
            expected = gradients_of(range(4), build(Pointwise, torch.float32))
        assert_same_weights(model, expected, gradients=True, **({"rtol": 0.03, "atol": 0.01} if autocast else {}))

    ranks.run(body, (2, 2))


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_one_replica_may_have_a_plain_sample(ranks, wrapper):
    def body(mesh):
        job = Job(mesh)
        model = WRAPPERS[wrapper](build(), job)
        model(**(sample(1) if job.replica else job.scatter(sample(0)))).backward()
        assert_same_weights(model, gradients_of([0, 1]), gradients=True)

    ranks.run(body, (2, 2))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("wrapper", ["fsdp over data", "ddp over data"])
def test_checkpointed_layers_with_their_inputs_offloaded(ranks, wrapper, reentrant):
    def body(mesh):
        job = Job(mesh)
        model = WRAPPERS[wrapper](build(recompute=reentrant), job)
        inputs = sample(job.replica)
        with st.domain_parallel(job.domain), torch.autograd.graph.save_on_cpu(pin_memory=True):
            loss = model(**job.scatter(inputs))
        loss.backward()
        assert_same_weights(model, gradients_of([0, 1]), gradients=True)

    ranks.run(body, (2, 2))


@pytest.mark.parametrize("wrapper", FSDP)
def test_fsdp_mixed_precision(ranks, wrapper):
    def body(mesh):
        job, policy = Job(mesh), MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
        model = WRAPPERS[wrapper](build(dtype=torch.float32), job, mp_policy=policy)
        backward(model, job, 2)
        for ours, theirs in zip(model.parameters(), gradients_of([2, 3], build(dtype=torch.float32)), strict=True):
            assert ours.grad.dtype == torch.float32
            assert (whole(ours.grad) - theirs).norm() < 0.05 * theirs.norm()

    ranks.run(body, (2, 3))


@pytest.mark.parametrize("axes", [("row", "col"), ("col",)], ids=str)
def test_fsdp_on_a_mesh_that_holds_part_of_the_domain(ranks, axes):
    def body(mesh):
        job = Job(mesh)
        model = fsdp(build(), mesh[axes])
        backward(model, job)
        assert_same_weights(model, gradients_of([0]), gradients=True)

    ranks.run(body, (1, 2, 2))


class Branching(Model):
    def __init__(self):
        super().__init__()
        self.never, self.sometimes = nn.Linear(2, 2), nn.Linear(1, 1)

    def forward(self, tokens, target):
        extra = self.sometimes(target[..., None].double()).mean() if tokens.shape[1] == 7 else 0
        return super().forward(tokens, target) + extra


@pytest.mark.parametrize("wrapper", DDP)
def test_parameters_that_one_replica_or_none_uses(ranks, wrapper):
    def body(mesh):
        job = Job(mesh)
        model = WRAPPERS[wrapper](build(Branching), job, find_unused_parameters=True)
        backward(model, job)
        assert_same_weights(model, gradients_of([0, 1], build(Branching)), gradients=True)
        assert model.module.never.weight.grad is None

    ranks.run(body, (2, 2))


@pytest.mark.parametrize(
    "options", [{"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-4}, {"static_graph": True}, {}], ids=str
)
def test_ddp_options_and_a_users_communication_hook(ranks, options):
    def body(mesh):
        job = Job(mesh)
        model = WRAPPERS["ddp over data"](build(), job, **options)
        if not options:
            model.register_comm_hook(job.data.get_group(), allreduce_hook)
        for number in (0, 2, 4):  # DDP rebuilds its buckets on the way.
            model.zero_grad()
            backward(model, job, number)
            assert_same_weights(model, gradients_of([number, number + 1]), gradients=True)

    ranks.run(body, (2, 2))


@pytest.mark.parametrize("wrapper", DDP)
def test_gradients_that_ddp_does_not_reduce_are_complete(ranks, wrapper):
    def body(mesh):
        job = Job(mesh)
        model = WRAPPERS[wrapper](build(), job)
        backward(model, job)
        model.zero_grad()
        backward(model.module, job)
        assert_same_weights(model, gradients_of([job.replica]), gradients=True)
        loss = model(**job.scatter(sample(job.replica)))
        assert_close(list(torch.autograd.grad(loss, list(model.parameters()))), gradients_of([job.replica]))

    ranks.run(body, (2, 2))


def test_a_ddp_that_was_not_seen_being_built(ranks):
    def body(mesh):
        job = Job(mesh)
        with torch.nn.modules.module.register_module_module_registration_hook(lambda *_: None) as handle:
            hooks = handle.hooks_dict_ref()
            kept = dict(hooks)
            hooks.clear()
            early = WRAPPERS["ddp over data"](build(), job)
            hooks.update(kept)
        for model in (early, early, copy.deepcopy(WRAPPERS["ddp over all"](build(), job))):
            model.zero_grad()
            backward(model, job)
            assert_same_weights(model, gradients_of([0, 1]), gradients=True)

    ranks.run(body, (2, 3))


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1(ranks, use_orig_params):
    def body(mesh):
        job = Job(mesh)
        model = FullyShardedDataParallel(
            build(), job.data.get_group(), device_id=torch.get_default_device(), use_orig_params=use_orig_params
        )
        optimiser = sgd(model.parameters())
        for step in range(2):
            optimiser.zero_grad()
            backward(model, job, 2 * step)
            optimiser.step()
        with FullyShardedDataParallel.summon_full_params(model):
            assert_same_weights(model, one_process(2, 2)[1])

    ranks.run(body, (2, 2))


@pytest.mark.parametrize(("wrapper", "foreach"), list(zip(WRAPPERS, [True, False, False, True], strict=True)))
def test_a_sharded_table_trains_with_clipping_and_accumulation(ranks, wrapper, foreach):
    def body(mesh):
        job = Job(mesh)
        model = WRAPPERS[wrapper](shard_table(build(), job), job)
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, foreach=foreach)
        for step in range(2):
            optimiser.zero_grad()
            for number, scope in [(4 * step, no_sync(model)), (4 * step + 2, contextlib.nullcontext())]:
                with scope:
                    (model(**job.scatter(sample(number + job.replica))) / 2).backward()
            with st.domain_parallel(job.domain, strict=True):
                assert float(whole(nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=foreach))) > 0.5
                optimiser.step()
        assert_same_weights(model, one_process(2, 4, clip=0.5)[1])

    ranks.run(body, (2, 2))


class WithOptionalTable(Pointwise):
    def __init__(self):
        super().__init__()
        self.table, self.never = nn.Parameter(torch.ones(7)), nn.Parameter(torch.ones(7))

    def forward(self, tokens, target):
        return super().forward(tokens, target) + ((self.table * tokens).sum() if tokens.shape[1] == 7 else 0)


@pytest.mark.parametrize("wrapper", ["fsdp over all", "ddp over data"])
def test_sharded_tables_that_one_replica_or_none_uses(ranks, wrapper):
    def body(mesh):
        job, model = Job(mesh), build(WithOptionalTable, torch.float32)
        model.never = copy.deepcopy(shard_table(model, job).table)
        backward(WRAPPERS[wrapper](model, job), job)
        assert_same_weights(model, gradients_of([0, 1], build(WithOptionalTable, torch.float32)), gradients=True)

    ranks.run(body, (2, 2))


def test_fsdp1_refuses_a_sharded_table(ranks):
    def body(mesh):
        job = Job(mesh)
        with pytest.raises(st.ShardingError, match="fully_shard"):
            FullyShardedDataParallel(
                shard_table(build(), job), job.data.get_group(), device_id=torch.get_default_device()
            )

    ranks.run(body, (2, 2))


def test_ddp_starts_all_replicas_of_a_sharded_table_equal_and_refuses_other_cuts(ranks):
    def body(mesh):
        job, model = Job(mesh), build()
        model.table.data += job.replica
        model = WRAPPERS["ddp over all"](shard_table(model, job), job)
        assert_close(whole(model.module.table), build().table)
        model = build()
        model.table.data = model.table.data[job.replica :]
        with pytest.raises(st.ShardingError, match="replicas of table differ"):
            WRAPPERS["ddp over all"](shard_table(model, job), job)

    ranks.run(body, (2, 2))

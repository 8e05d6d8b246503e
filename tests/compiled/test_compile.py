"""``torch.compile`` on uneven cuts. Inductor takes long, so most cases only trace."""

import contextlib
import copy
import threading
import time
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import shard_utils
import shardtensor as st
from shardtensor._communication import opaque
from shardtensor.testing import Sharded, assert_matches_serial
from tests.compiled import blocks
from tests.meter import meter
from tests.samples import collectives, line, randn
from tests.training.setups import WRAPPERS, Job, assert_same_weights, build, gradients_of, sample


@contextlib.contextmanager
def fresh_compiler():
    torch.compiler.reset()
    with torch._inductor.config.patch(compile_threads=1):
        yield
    torch.compiler.reset()


def when_sharded(function, **options):
    """Eager on the whole arguments, and compiled on the sharded ones."""
    compiled = torch.compile(function, **({"backend": "aot_eager", "fullgraph": True} | options))
    return lambda *args: (compiled if isinstance(args[0], st.ShardTensor) else function)(*args)


def check(ranks, function, *args, fullgraph=True, **options):
    def body(mesh):
        with fresh_compiler():
            assert_matches_serial(mesh, when_sharded(function, fullgraph=fullgraph), *args, **options)

    ranks.run(body, tuple(len(cut[1]) for cut in args[0].cuts))


def step(module, args):
    leaves = [arg.detach().requires_grad_() for arg in args]
    result = module(*leaves)
    result.sin().sum().backward()
    return result, [leaf.grad for leaf in leaves], [p.grad for p in module.parameters()], list(module.buffers())


def check_block(ranks, module, args, backend):
    """In float64: in float32, plain PyTorch's own gradients of these blocks can be 2e-4 off."""
    module, args = module.double(), [Sharded(arg.whole.double(), *arg.cuts) for arg in args]

    def body(mesh):
        expected = step(copy.deepcopy(module), [arg.whole for arg in args])
        counter = CompileCounterWithBackend(backend)
        with fresh_compiler(), st.domain_parallel(mesh, strict=True):
            compiled = torch.compile(st.prepare(module, mesh), backend=counter, fullgraph=True)
            actual = step(compiled, [arg.on(mesh) for arg in args])
        torch.testing.assert_close(st.materialize(actual), expected)
        assert counter.frame_count == 1 and actual[0].spec.cut_axes

    ranks.run(body, tuple(len(cut[1]) for cut in args[0].cuts), timeout=500)


@pytest.mark.parametrize("block", [pytest.param(blocks.pairformer, marks=pytest.mark.sweep), blocks.convolutions])
def test_blocks_match_serial_under_inductor(ranks, block):
    check_block(ranks, *block(), "inductor")


@pytest.mark.parametrize("block", [blocks.pairformer, blocks.convolutions])
def test_blocks_match_serial_with_an_empty_shard(ranks, block):
    check_block(ranks, *block((19, 0)), "aot_eager")


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)])
def test_only_the_halos_of_a_convolution_leave_the_graph(ranks, backend):
    image, weight = Sharded(randn(1, 2, 41, 39), (2, (21, 20)), (3, (19, 20))), randn(3, 2, 3, 3)

    def body(mesh):
        function = when_sharded(lambda x, w: F.conv2d(x.sin(), w, padding=1).tanh(), backend=backend)
        with fresh_compiler(), mock.patch.object(opaque, "_work", wraps=opaque._work) as work:
            assert_matches_serial(mesh, function, image, weight)
        return max(tensor.numel() for call in work.call_args_list for tensor in call.args[1])

    assert max(ranks.run(body, (2, 2), timeout=500)) < 100


def test_new_cuts_and_lengths_get_new_graphs_and_old_ones_are_reused(ranks):
    def function(x, mask):
        return (x * mask).softmax(0) / x.shape[0] + x.cumsum(0)

    cases = [(line(randn(sum(cuts), 3), 0, *cuts), randn(sum(cuts), 1)) for cuts in [(3, 4), (3, 2), (2, 3), (3, 4)]]

    def body(mesh):
        counter = CompileCounterWithBackend("aot_eager")
        with fresh_compiler():
            compiled = when_sharded(function, backend=counter)
            for args in cases:
                assert_matches_serial(mesh, compiled, *args, stays_sharded=True)
        return counter.frame_count

    assert ranks.run(body, (2,)) == [3, 3]


def test_compiled_attention_keeps_the_memory_and_traffic_of_eager(ranks):
    module, args = blocks.pairformer((32, 32))

    def body(mesh):
        sharded, costs = [arg.on(mesh) for arg in args], []
        with fresh_compiler():
            for run in (module, torch.compile(module, backend="aot_eager", fullgraph=True)):
                step(run, sharded)
                with meter() as reading, collectives() as sent:
                    step(run, sharded)
                costs.append((reading.largest, sum(sent)))
        assert costs[1][0] <= costs[0][0] and costs[1][1] <= 1.05 * costs[0][1], costs

    ranks.run(body, (2,))


def test_a_leaf_that_only_compiled_code_uses_gets_a_gradient_with_its_cuts(ranks):
    check(ranks, lambda x, y: x.sin() * y, line(randn(5, 3), 0, 4, 1), line(randn(5, 1), 0, 2, 3))


def test_a_whole_step_may_be_compiled_with_the_librarys_calls_in_it(ranks):
    whole, weight = randn(5, 3), randn(3, 2)

    def body(mesh):
        def step(weight):
            x = st.scatter_sample({"x": whole}, 0, mesh, {"x": (0,)})["x"]
            with st.domain_parallel(mesh):
                y = (x @ weight).sin()
                y.square().mean().backward()
            return st.materialize(y), y.full_tensor().cos(), weight.grad

        with fresh_compiler():
            actual = torch.compile(step, backend="aot_eager")(weight.clone().requires_grad_())
        torch.testing.assert_close(actual, step(weight.clone().requires_grad_()))

    ranks.run(body, (2,))


def test_writes_to_inputs_reach_their_bases(ranks):
    def double(x):
        return x.mul_(2).sum()

    x = line(randn(5, 3), 0, 4, 1)

    def body(mesh):
        def function(x):
            x = x.clone()
            return compiled(x), compiled(x[1:]), compiled(x[4]), x

        with fresh_compiler():
            compiled = when_sharded(double, fullgraph=False)
            assert_matches_serial(mesh, function, x, backward=False)

    ranks.run(body, (2,))


def test_other_threads_run_while_the_compiler_fetches_an_input(ranks, tmp_path):
    """Gloo's threads need the GIL to finish with a buffer, so a rank that waits with it may wait for ever."""
    go = tmp_path / "go"

    def body(mesh):
        row = line(torch.arange(15.0).view(5, 3), 0, 4, 1).on(mesh)[4]
        if mesh.get_rank() == 0:
            threading.Timer(0.2, go.touch).start()
        while mesh.get_rank() == 1 and not go.exists():
            time.sleep(0.01)
        with enable_python_dispatcher():
            return row._local_tensor.tolist()

    assert ranks.run(body, (2,), timeout=30) == [[12, 13, 14]] * 2


def test_views_may_leave_a_graph(ranks):
    def function(z):
        return *z.sin().chunk(2, -1), z.transpose(0, 1), z.cos()[1]

    check(ranks, function, Sharded(randn(5, 5, 4), (0, (4, 1)), (1, (2, 3))), strict=True)


@pytest.mark.parametrize("backward", [False, True])
def test_a_product_that_waits_for_its_consumer_may_leave_a_graph(ranks, backward):
    check(ranks, lambda z: z @ z.mT, line(randn(1, 24, 24, 2), 1, 20, 4), fullgraph=not backward, backward=backward)


def test_checkpoints_embeddings_and_losses_compile(ranks):
    def function(labels, table):
        x = checkpoint(lambda x: (x @ x.mT).softmax(-1) @ x, F.embedding(labels, table), use_reentrant=False)
        return F.cross_entropy(x, labels)

    check(ranks, function, line(torch.tensor([0, 2, 1, 1, 2]), 0, 1, 4), randn(3, 3))


def test_dropout_draws_anew_each_call_and_backward_uses_the_same_mask(ranks):
    def body(mesh):
        x = Sharded(torch.ones(40, 8), (0, (30, 10))).on(mesh).requires_grad_()
        with fresh_compiler():
            dropout = torch.compile(lambda x: F.dropout(x, 0.5), backend="aot_eager", fullgraph=True)
            first, second = dropout(x), dropout(x)
            first.sum().backward()
        assert torch.equal(x.grad, first) and not torch.equal(first, second) and 0.7 < first.mean() < 1.3

    ranks.run(body, (2,))


def test_neighbour_search_and_indexing_work_inside_a_compiled_model(ranks):
    def function(points, features):
        indices, _ = shard_utils.knn(points.detach() * 2, points.detach(), 3)
        return shard_utils.gather_neighbors(features.sin(), indices).mean(1) + features[indices[:, 0]].cos()

    check(ranks, function, line(randn(9, 3), 0, 7, 2), line(randn(9, 2), 0, 7, 2), fullgraph=False)


@pytest.mark.parametrize("wrapper", ["fsdp over all", "ddp over data"])
@pytest.mark.parametrize("part", ["blocks", "model"])
def test_compiled_modules_under_wrappers_give_the_gradients_of_one_process(ranks, wrapper, part):
    def body(mesh):
        job, model, counter = Job(mesh), build(), CompileCounterWithBackend("aot_eager")
        with fresh_compiler():
            if part == "blocks":
                model.blocks[0].compile(backend=counter)
            wrapped = WRAPPERS[wrapper](
                model,
                job,
            )
            run = wrapped if part == "blocks" else torch.compile(wrapped, backend=counter)
            run(**job.scatter(sample(3 * job.replica))).backward()
        assert_same_weights(model, gradients_of([3 * replica for replica in range(job.replicas)]), gradients=True)
        assert counter.op_count > 5

    ranks.run(body, (2, 2))


def test_a_graph_that_spans_several_of_ddps_buckets_stays_whole(ranks):
    def body(mesh):
        job = Job(mesh)
        torch.manual_seed(0)
        model, inputs = blocks.Wide().double(), torch.randn(2, 5, 400).double()
        expected = torch.autograd.grad(sum(model(x).square().sum() for x in inputs) / 2, model.parameters())
        with fresh_compiler():
            counter = CompileCounterWithBackend("aot_eager")
            run = torch.compile(WRAPPERS["ddp over data"](model, job, bucket_cap_mb=1), backend=counter)
            run(Sharded(inputs[job.replica], (0, (4, 1))).on(job.domain)).square().sum().backward()
        assert_same_weights(model, expected, gradients=True)
        return counter.frame_count

    assert ranks.run(body, (2, 2)) == [1] * 4


@pytest.mark.cpu
def test_a_bad_label_raises_on_every_rank_in_compiled_code_too(ranks):
    logits, labels = line(randn(3, 4), 0, 2, 1), line(torch.tensor([0, 1, 4]), 0, 2, 1)

    def body(mesh):
        with fresh_compiler(), pytest.raises(IndexError, match="out of range"):
            when_sharded(lambda x, y: F.cross_entropy(x, y))(logits.on(mesh), labels.on(mesh))

    ranks.run(body, (2,))

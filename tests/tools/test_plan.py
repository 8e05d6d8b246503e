"""Predictions against the meter, and what a plan does where it has no values."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardtensor as st
from shardtensor._cli.fold.model import demo_model
from shardtensor._cli.main import main
from shardtensor._tools.workload import call_model, differentiable_outputs
from tests.meter import meter
from tests.tools.jobs import marked
from tutorials import pair_model

PAIR_MODEL = (pair_model.model(), pair_model.sample, pair_model.dims)


def pairformer(blocks=1):
    from boltz.model.layers.pairformer import PairformerModule

    return PairformerModule(64, 32, blocks, 2, pairwise_head_width=8, pairwise_num_heads=4, v2=True)


def pairformer_sample(length):
    masks = {"mask": torch.ones(1, length), "pair_mask": torch.ones(1, length, length)}
    return {"s": torch.randn(1, length, 64), "z": torch.randn(1, length, length, 32), **masks}


CASES = {
    "pair model": (pair_model.model, pair_model.sample, pair_model.dims),
    "pairformer": (pairformer, pairformer_sample, {"s": 1, "z": (1, 2), "mask": 1, "pair_mask": (1, 2)}),
    "triangle attention": (
        lambda: pairformer().layers[0].tri_att_start,
        lambda length: [torch.randn(1, length, length, 32), torch.ones(1, length, length)],
        {0: (1, 2), 1: (1, 2)},
    ),
    "esmfold2": (lambda: demo_model().folding_trunk, lambda n: [torch.randn(1, n, n, 64)], {0: (1, 2)}),
}


@pytest.mark.parametrize(
    ("name", "shape", "backward"),
    [
        ("pair model", (2, 3), True),
        ("pairformer", (2, 2), False),
        ("pairformer", (3,), True),
        ("triangle attention", (2, 2), False),
        ("triangle attention", (2,), True),
        ("esmfold2", (2, 2), False),
    ],
)
def test_a_plan_is_within_15_percent_of_the_meter(ranks, name, shape, backward):
    build, sample, dims = CASES[name]

    def body(mesh):
        model = st.prepare(build().train(backward), mesh)
        inputs = st.scatter_sample(sample(101), 0, mesh, dims)
        with st.domain_parallel(mesh), torch.set_grad_enabled(backward), meter() as reading:
            result = call_model(model, inputs)
            if backward:
                outputs = differentiable_outputs(result)
                torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])
        return reading.peak, reading.sent

    peak, sent = map(max, zip(*ranks.run(body, shape), strict=True))
    size = shape if len(shape) == 2 else shape[0]
    plan = st.plan(build().train(backward), sample, dims, length=101, ranks=size, backward=backward)
    assert plan.peak - plan.weights - plan.inputs == pytest.approx(peak, rel=0.15)
    assert plan.sent == pytest.approx(sent, rel=0.15)


def test_a_model_without_weights_is_planned_at_a_size_that_no_machine_holds():
    with torch.device("meta"):
        model = pair_model.model()
    plan = st.plan(model, pair_model.sample, pair_model.dims, length=60_000, ranks=16)
    assert plan.weights == sum(weight.nbytes for weight in model.parameters())
    assert plan.largest[0].bytes == 15_000**2 * 32 * 4
    assert "pair_model.py:18 in forward" in plan.largest[0].line
    assert sum(row.bytes_at_peak for row in plan.largest) <= plan.peak


def test_a_plan_leaves_the_model_and_the_process_as_they_were():
    model, state = pair_model.model(), torch.get_rng_state()
    st.plan(model, pair_model.sample, pair_model.dims, length=9, ranks=2, backward=True)
    assert all(type(weight) is nn.Parameter and weight.grad is None for weight in model.parameters())
    assert not dist.is_initialized() and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("maxsize", [None, 8])
def test_a_function_that_caches_tensors_gives_real_ones_after_a_plan(maxsize):
    constants = functools.lru_cache(maxsize)(lambda: {"rotations": [torch.eye(3)]})
    untouched = functools.lru_cache(maxsize)(lambda: torch.ones(3))
    before = untouched()
    planned(lambda _, sample: sample["x"][:, :3] @ constants()["rotations"][0] + untouched())
    assert torch.zeros(3, 3).add_(constants()["rotations"][0]).tolist() == torch.eye(3).tolist()
    assert untouched() is before


def test_a_tensor_that_outlives_its_plan_is_refused():
    kept = []
    planned(lambda *_: kept.append(torch.eye(3)))
    with pytest.raises(RuntimeError, match=r"made during shardtensor\.plan"):
        torch.zeros(3, 3).add_(kept[0])


def test_inference_mode_hides_no_intermediate_result():
    expected = st.plan(*PAIR_MODEL, length=50, ranks=2)
    assert st.plan(*PAIR_MODEL, length=50, ranks=2, step=torch.inference_mode()(call_model)).peak == expected.peak


def test_a_step_may_train_under_autocast_with_an_optimiser():
    def step(model, sample):
        optimiser = torch.optim.AdamW(model.parameters())
        with torch.enable_grad(), torch.autocast("cpu"):
            model(sample["x"]).sum().backward()
        optimiser.step()

    sample, dims = lambda n: {"x": torch.randn(n, 512)}, {"x": 0}
    plan = st.plan(nn.Linear(512, 512), sample, dims, length=4, ranks=2, step=step)
    assert plan.peak >= 4 * plan.weights  # with gradients and two moments


@pytest.mark.parametrize("memory", [2e5, 80e9])
def test_the_longest_input_fits_and_one_that_is_1_percent_longer_does_not(memory):
    plan = st.longest_input(*PAIR_MODEL, memory=memory, ranks=2)
    assert plan.peak <= memory < st.plan(*PAIR_MODEL, length=int(plan.length * 1.01) + 1, ranks=2).peak


def test_when_the_weights_do_not_fit_it_says_so():
    with pytest.raises(ValueError, match=r"No length fits in 1000.0 B: weights take 93.0 KiB"):
        st.longest_input(*PAIR_MODEL, memory=1000, ranks=2)


def planned(step, mask=lambda n: torch.empty(n, dtype=torch.bool), **options):
    sample = lambda n: {"x": torch.empty(n, n), "mask": mask(n)}  # noqa: E731
    return st.plan(nn.Identity(), sample, {"x": (0, 1)}, length=1000, ranks=2, step=step, **options)


def atoms(_, sample):
    count = int(sample["mask"].sum())  # the count
    return torch.zeros(count, 1024)


def chosen(_, sample):
    return torch.zeros(1000)[sample["mask"]][:, None].repeat(8, 1024)  # the selection


@pytest.mark.parametrize(("step", "comment", "rows"), [(atoms, "the count", 500), (chosen, "the selection", 4000)])
def test_a_shape_that_depends_on_values_is_computed_or_supplied(step, comment, rows):
    assume = {f"test_plan.py{marked(comment)}": lambda length: length // 2}
    for plan in (planned(step, lambda n: torch.arange(n) % 2 == 0), planned(step, assume=assume)):
        assert plan.largest[0].tensor == f"({rows}, 1024) float32" and not plan.guesses


def test_without_values_a_count_is_asked_for_and_a_mask_is_guessed():
    with pytest.raises(ValueError, match=f'assume={{"test_plan.py{marked("the count")}": N}}'):
        planned(atoms)
    assert list(planned(chosen).guesses.values()) == [1000]


def test_values_are_followed_through_views_writes_and_shards():
    def step(_, sample):
        counts = torch.zeros(2, 1000, dtype=torch.long)
        counts[1, ::2] = 3
        counts += (sample["x"].new_ones(1000, 1000).triu().sum(0) > 900).long()
        return torch.zeros(1000).repeat_interleave(counts[1])[:, None].repeat(1, 4096)

    assert planned(step).largest[0].tensor == "(1600, 4096) float32"


def test_a_guessed_flag_is_reported_and_can_be_overruled():
    def step(_, sample):
        return sample["x"].repeat(2, 1, 1) if (sample["x"] > 0).all() else None  # the flag

    guessed, told = planned(step), planned(step, assume={f"test_plan.py{marked('the flag')}": True})
    assert f"Guessed False at {__file__}{marked('the flag')}" in str(guessed)
    assert not told.guesses and told.peak > guessed.peak


def test_a_sharded_mask_and_sharded_indices_are_taken_to_be_spread_evenly(ranks):
    def sample(length):
        return {"x": torch.randn(length, 512), "index": torch.randperm(length), "mask": torch.arange(length) % 4 == 0}

    def step(_, sample):
        return sample["x"][sample["index"]][sample["mask"]]  # the sharded mask

    dims = dict.fromkeys(sample(1), 0)

    def body(mesh):
        inputs = st.scatter_sample(sample(4000), 0, mesh, dims)
        with meter() as reading:
            step(None, inputs)
        return reading.sent

    assume = {f"test_plan.py{marked('the sharded mask')}": 1000}
    plan = st.plan(nn.Identity(), sample, dims, length=4000, ranks=2, step=step, assume=assume)
    assert plan.sent == pytest.approx(max(ranks.run(body, (2,))), rel=0.15)
    assert plan.largest[0].bytes == 2000 * 512 * 4


@pytest.mark.parametrize("count_is", ["computed", "assumed"])
def test_backward_through_a_masked_select_is_planned(ranks, count_is):
    def sample(length):
        return {"x": torch.randn(length, 512), "mask": torch.arange(length)[:, None] % 2 == 0}

    def step(model, sample):
        with torch.enable_grad():
            selected = model(sample["x"]).masked_select(sample["mask"])  # the selected rows
            selected.square().sum().backward()

    dims = dict.fromkeys(sample(1), 0)

    def body(mesh):
        model, inputs = st.prepare(nn.Linear(512, 512), mesh), st.scatter_sample(sample(4000), 0, mesh, dims)
        with st.domain_parallel(mesh), meter() as reading:
            step(model, inputs)
        return reading.peak

    assume = {f"test_plan.py{marked('the selected rows')}": 2000 * 512} if count_is == "assumed" else {}
    plan = st.plan(nn.Linear(512, 512), sample, dims, length=4000, ranks=2, step=step, assume=assume)
    assert plan.peak - plan.weights - plan.inputs == pytest.approx(max(ranks.run(body, (2,))), rel=0.15)


def picked_rows(rows, mask):
    return rows[mask]  # the picked rows


def replaced_rows(rows, mask):
    rows[mask] = 2 * rows[:2000]  # the replaced rows
    return rows


def scattered_rows(rows, mask):
    return rows.masked_scatter(mask[:, None], 2 * rows[:2000])  # the scattered rows


@pytest.mark.parametrize(
    ("use", "mark", "count"),
    [
        (picked_rows, "the picked rows", 2000),
        (replaced_rows, "the replaced rows", 2000),
        (scattered_rows, "the scattered rows", 2000 * 512),
    ],
)
def test_a_count_assumed_for_a_line_holds_in_its_backward(use, mark, count):
    def sample(length):
        return {"x": torch.randn(length, 512), "even": torch.arange(length) % 2 == 0}

    def plan(find_mask, **options):
        def step(model, sample):
            rows = model(sample["x"])
            return use(rows, find_mask(rows, sample))

        model, dims = nn.Linear(512, 512), dict.fromkeys(sample(1), 0)
        return st.plan(model, sample, dims, length=4000, ranks=2, step=step, backward=True, **options)

    computed = plan(lambda _, sample: sample["even"])
    assumed = plan(lambda rows, _: rows[:, 0] > 0, assume={f"test_plan.py{marked(mark)}": count})
    assert assumed.peak == pytest.approx(computed.peak, rel=0.01) and not assumed.guesses


def test_repeated_layers_are_counted_but_not_run_again():
    runs, (_, sample, dims) = [], CASES["pairformer"]
    deep = pairformer(12).eval()
    for layer in deep.layers:
        layer.transition_z.register_forward_hook(lambda *_: runs.append(None))
    many, few = (st.plan(model, sample, dims, length=600, ranks=2) for model in (deep, pairformer(3).eval()))
    assert len(runs) <= 4
    assert (many.peak - many.weights, many.sent) == pytest.approx((few.peak - few.weights, 4 * few.sent), rel=0.01)


@pytest.mark.parametrize(
    ("options", "status", "ending"),
    [
        ("--ranks 2x1 --length 100 --memory 1", 0, "It fits in 1 GB (953.7 MiB).\n"),
        ("--ranks 2 --length 9000 --memory 1GB --backward", 1, "It does not fit in 1 GB (953.7 MiB).\n"),
    ],
)
def test_the_command_says_whether_it_fits(capsys, options, status, ending):
    assert main(["plan", pair_model.__file__, *options.split()]) == status
    assert capsys.readouterr().out.endswith(ending)


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        (pair_model.__file__, "--ranks 2", "give --length, --memory or both"),
        (pair_model.__file__, "--ranks 2x0 --length 5", "expected a whole number"),
        (pair_model.__file__, "--ranks 2 --memory nan", "positive number of gigabytes"),
        ("missing.py", "--ranks 2 --length 5", "there is no file missing.py"),
        (__file__, "--ranks 2 --length 5", "lacks model and sample and dims"),
    ],
)
def test_the_command_refuses_bad_arguments(capsys, file, options, message):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", file, *options.split()])
    assert message in capsys.readouterr().err

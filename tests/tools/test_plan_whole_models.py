"""Whole models, from their own featurisers to their own scores, are planned with nothing assumed."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import shardtensor as st
from shardtensor._cli.fold.model import demo_model
from tests.meter import meter
from tests.models import test_esmfold2
from tests.models.whole import boltz, openfold3, protenix

pytestmark = pytest.mark.filterwarnings("ignore:.*Disabling autocast", "ignore::shardtensor.GatherWarning")

esmfold2 = SimpleNamespace(
    model=demo_model, features=test_esmfold2.features, DIMS=test_esmfold2.DIMS, predict=test_esmfold2.fold
)
MODELS = {"esmfold2": esmfold2, "boltz": boltz, "openfold3": openfold3, "protenix": protenix}


def assert_close_to_the_meter(package, step, batch, length, ranks, backward=False):
    model = package.model()

    def body():
        mesh = st.init_meshes(ranks).domain
        st.prepare(model, mesh)
        sample = st.scatter_sample(batch if dist.get_rank() == 0 else None, 0, mesh, package.DIMS)
        with meter() as reading, st.domain_parallel(mesh), torch.set_grad_enabled(backward):
            result = step(model, sample)
            if backward:
                result.backward()
        return reading.peak

    measured = max(st.launch(body, ranks))
    plan = st.plan(model, lambda _: batch, package.DIMS, length=length, ranks=ranks, step=step, backward=backward)
    predicted = plan.peak - plan.weights - plan.inputs
    print(f"predicted / measured: {predicted / measured:.3f}")
    assert predicted == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize(
    ("name", "length", "ranks"),
    [
        ("esmfold2", 101, 2),
        *(pytest.param(name, *size, marks=pytest.mark.sweep) for name in MODELS for size in ((61, 3), (163, 4))),
    ],
)
def test_inference_is_within_15_percent_of_the_meter(name, length, ranks):
    package = MODELS[name]
    assert_close_to_the_meter(package, package.predict, package.features(length), length, ranks)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["boltz", "openfold3", "protenix"])
def test_a_training_step_is_within_15_percent_of_the_meter(name):
    package = MODELS[name]
    assert_close_to_the_meter(package, package.loss, package.labelled(41), 41, 2, backward=True)

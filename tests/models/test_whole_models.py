"""Boltz-2, OpenFold3 and Protenix from their own featurisers to their own scores and losses."""

import pytest
import torch.distributed as dist

import shardtensor as st
from tests.models.stacks import assert_similar
from tests.models.whole import boltz, openfold3, protenix

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Disabling autocast")

MODELS = {"boltz": boltz, "openfold3": openfold3, "protenix": protenix}


def infer(package, model, batch):
    return package.predict(model, batch)


def train(package, model, batch):
    loss = package.loss(model, batch)
    loss.backward()
    return loss.detach(), {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def assert_matches(name, step, shape, length=23):
    package = MODELS[name]
    model, batch = package.model(), (package.labelled if step is train else package.features)(length)

    def body():
        mesh = st.init_meshes(shape).domain
        st.prepare(model, mesh)
        sample = st.scatter_sample(batch if dist.get_rank() == 0 else None, 0, mesh, package.DIMS)
        with st.domain_parallel(mesh, serial_rng=True):
            return st.materialize(step(package, model, sample))

    results = st.launch(body, shape if isinstance(shape, int) else shape[0] * shape[1])
    expected = step(package, model, batch)
    for actual in results:
        assert_similar(actual, expected, 2e-3)


@pytest.mark.sweep
@pytest.mark.parametrize("shape", [3, (2, 2)])
@pytest.mark.parametrize("step", [infer, train])
@pytest.mark.parametrize("name", MODELS)
def test_it_matches_the_unsharded_model(name, step, shape):
    assert_matches(name, step, shape)

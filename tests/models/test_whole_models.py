"""Boltz-2, OpenFold3 and Protenix from their own featurisers to their own scores and losses."""

from contextlib import nullcontext

import pytest
import torch.distributed as dist

import shardtensor as st
from tests.models.stacks import assert_similar
from tests.models.whole import boltz, openfold3, protenix
from tests.streaming.sizes import tiny_blocks

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Disabling autocast")

MODELS = {"boltz": boltz, "openfold3": openfold3, "protenix": protenix}


def infer(package, model, batch):
    return package.predict(model, batch)


def train(package, model, batch):
    loss = package.loss(model, batch)
    loss.backward()
    return loss.detach(), {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


@pytest.mark.sweep
@pytest.mark.parametrize(("ranks", "streams"), [(3, False), (4, True)], ids=["eager", "streamed"])
@pytest.mark.parametrize("step", [infer, train])
@pytest.mark.parametrize("name", MODELS)
def test_it_matches_the_unsharded_model(name, step, ranks, streams):
    package = MODELS[name]
    model, batch = package.model(), (package.labelled if step is train else package.features)(23)

    def body():
        mesh = st.init_meshes(ranks).domain
        st.prepare(model, mesh)
        sample = st.scatter_sample(batch if dist.get_rank() == 0 else None, 0, mesh, package.DIMS)
        with tiny_blocks(2**20, 2**14) if streams else nullcontext(), st.domain_parallel(mesh, serial_rng=True):
            return st.materialize(step(package, model, sample))

    results = st.launch(body, ranks)
    expected = step(package, model, batch)
    for actual in results:
        assert_similar(actual, expected, 2e-3)

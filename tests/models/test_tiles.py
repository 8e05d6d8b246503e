"""Peak memory of each model family at its released widths."""

import pytest

from tests.models.released import WORKLOADS, Workload, boltz_pair_bias_attention

LIMITS = [
    ("ESMFold2 trunk", (1,), 4.5),
    ("ESMFold2 trunk", (2, 2), 4.5),
    ("Boltz-2 trunk", (2, 2), 5),
    ("OpenFold3 trunk", (2, 2), 5),
    ("Protenix trunk", (2, 2), 5),
    ("Training ESMFold2's trunk", (2, 2), 22),
    pytest.param("Whole ESMFold2 fold", (2, 2), 10, marks=pytest.mark.sweep),
    pytest.param("Training Boltz-2's trunk", (2, 2), 24, marks=pytest.mark.sweep),
]


@pytest.mark.parametrize(("name", "shape", "limit"), LIMITS, ids=str)
def test_a_rank_holds_few_tiles(ranks, name, shape, limit):
    assert max(ranks.run(WORKLOADS[name].tiles, shape)) < limit


def test_backward_of_a_pair_bias_holds_little_beside_the_gradient_of_the_pair(ranks):
    workload = Workload(boltz_pair_bias_attention, 251, 128, trains=True)
    assert max(ranks.run(workload.tiles, (2, 2))) < 2.8

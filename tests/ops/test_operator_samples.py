import random

import pytest

from tests.ops import sweep

SLICE = random.Random(0).sample(sorted(sweep.operators()), 80)


@pytest.mark.parametrize("name", SLICE)
@pytest.mark.cpu
def test_operator_matches_serial(ranks, name):
    count, faults = sweep.faults(ranks, name, limit=3)
    assert count and set(faults) <= ({"refused"} if name in sweep.REFUSED else set()), faults

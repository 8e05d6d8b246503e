"""Chains go to torch.compile once each, and nothing that goes wrong there reaches a result."""

import os
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo import utils as dynamo

import shardtensor as st
from shardtensor._dispatch import pieces
from shardtensor._lazy import fusing
from shardtensor.testing import Sharded, assert_matches_serial
from tests.samples import randn
from tests.streaming.sizes import tiny_blocks
from tests.streaming.test_random_graphs import run_programs


@contextmanager
def afresh(when="always", compiler=None):
    """Yields the functions that were compiled. A stand-in for the compiler keeps a test quick."""
    compiled, compiler = [], compiler or torch.compile

    def counting(function, **options):
        compiled.append(function)
        return compiler(function, **options)

    with (
        mock.patch.dict(fusing._compiled, clear=True),
        mock.patch.dict(fusing._written, clear=True),
        st.fused_blocks(when),
        mock.patch.object(torch, "compile", counting),
    ):
        yield compiled


def unchanged(function, **_):
    return function


def transitions(z, *weights):
    for up, down in zip(weights[::2], weights[1::2], strict=True):
        gate, value = F.linear(F.layer_norm(z, z.shape[-1:]), up).chunk(2, -1)
        z = z + F.linear(F.silu(gate) * value, down)
    return z


def check_transitions(mesh, length, layers=2):
    torch.manual_seed(length)
    z = Sharded(randn(1, length, length, 16), (1, [length // 2, length - length // 2]))
    weights = [randn(*shape) / 4 for shape in [(64, 16), (16, 32)] * layers]
    with tiny_blocks(block=2**16), torch.no_grad():
        assert_matches_serial(mesh, transitions, z, *weights, backward=False)


def test_a_chain_is_compiled_once_for_all_layers_and_lengths(ranks):
    def body(mesh):
        before = dynamo.counters["stats"]["unique_graphs"]
        with afresh() as compiled:
            for length in (13, 18, 23):
                check_transitions(mesh, length, layers=3)
            assert not any(chain.has_failed for chain in fusing._compiled.values())
        return len(compiled), dynamo.counters["stats"]["unique_graphs"] - before

    assert ranks.run(body, (2,)) == [(1, 1)] * 2


def test_chains_of_shards_too_large_for_one_call_are_fused_too(ranks):
    def body(mesh):
        with afresh(compiler=unchanged) as compiled, mock.patch.object(pieces, "MOST_ELEMENTS", 500):
            check_transitions(mesh, 13)
            return len(compiled), any(chain.has_failed for chain in fusing._compiled.values())

    assert ranks.run(body, (2,)) == [(1, False)] * 2


def broken(function, **_):
    def run(*blocks):
        raise RuntimeError("no compiler here")

    return run


def wrong(function, **_):
    return lambda *blocks: [block * 1.01 for block in function(*blocks)]


@pytest.mark.parametrize(("compiler", "cause"), [(broken, "no compiler here"), (wrong, "not close")])
def test_a_chain_that_fails_runs_op_by_op_with_a_warning(ranks, compiler, cause):
    def body(mesh):
        with afresh(compiler=compiler), pytest.warns(RuntimeWarning, match=cause) as caught:
            check_transitions(mesh, 13)
        return len(caught)

    assert ranks.run(body, (2,)) == [1, 1]


def test_only_a_chain_that_has_run_for_long_is_hot(ranks):
    def body(mesh):
        counts = []
        with afresh("hot", unchanged) as compiled, mock.patch.dict(fusing.HOT_BYTES, cpu=2**21):
            for layers in (1, 40):
                check_transitions(mesh, 13, layers)
                counts.append(len(compiled))
        with afresh("never", unchanged) as compiled, mock.patch.dict(fusing.HOT_BYTES, cpu=0):
            check_transitions(mesh, 13)
        return [*counts, len(compiled)]

    assert ranks.run(body, (2,)) == [[0, 1, 0]] * 2


def test_replicas_are_never_fused_since_they_must_agree_to_the_bit(ranks):
    def body(mesh):
        torch.manual_seed(0)
        z, weights = Sharded(randn(1, 8, 8, 16), (1, [4, 4]), None), [randn(64, 16), randn(16, 32)]
        with afresh(compiler=unchanged) as compiled, tiny_blocks(), torch.no_grad():
            assert_matches_serial(mesh, transitions, z, *weights, backward=False)
        return len(compiled)

    assert ranks.run(body, (2, 2)) == [0] * 4


@pytest.mark.parametrize("mode", ["enable_grad", "inference_mode"])
@pytest.mark.parametrize(
    ("compiler", "count"), [(unchanged, 8), pytest.param(None, 2, marks=pytest.mark.sweep)], ids=["traced", "compiled"]
)
def test_random_programs_match_serial_in_chains(ranks, mode, compiler, count):
    def body(run, mesh):
        with afresh(compiler=compiler) as compiled:
            run(mesh)
            assert not any(chain.has_failed for chain in fusing._compiled.values())
        return len(compiled)

    assert sum(ranks.run(partial(body, partial(run_programs, mode, range(count))), (2,))) > 0


def test_an_unknown_choice_is_refused():
    with pytest.raises(ValueError, match='"never", "hot" or "always"'):
        st.fused_blocks("yes")
    command, variables = [sys.executable, "-c", "import shardtensor"], os.environ | {"SHARDTENSOR_FUSE": "1"}
    assert "SHARDTENSOR_FUSE must be" in subprocess.run(command, env=variables, capture_output=True, text=True).stderr

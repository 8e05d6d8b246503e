"""The wrappers around other libraries' helpers: when they are in place, and what they compute."""

import contextlib
import importlib
import inspect
import subprocess
import sys
import types
from unittest import mock

import pytest
import torch
import wrapt
from torch.testing import assert_close

import shard_utils
import shardtensor as st
from shard_utils import _adapters
from shard_utils._adapters import cuequivariance
from shard_utils._adapters.patching import Adapter, fingerprint
from shardtensor.testing import Sharded
from tests.models.stacks import randomised
from tests.samples import collectives, line, pair, randn, scattered

ESMFOLD = "transformers.models.esm.openfold_utils.chunk_utils"
HELPER = "def helper(x, scale=2):\n    return 'theirs', scale\n"


def chunk_layer(*args, **kwargs):
    return importlib.import_module(ESMFOLD).chunk_layer(*args, **kwargs)


def in_chunks(layer, *, grad=False, **options):
    def run(x, extras, out=None):
        with torch.set_grad_enabled(grad):
            return chunk_layer(layer, {"x": x, "extras": extras}, 3, 2, _out=out, **options), out

    return run


def mix(x, extras):
    """Mixes positions within a row, as only the batch dims are independent."""
    return x.cumsum(-2) * extras[0] + extras[1]["bias"].sum(-2, keepdim=True)


def extras():
    """Broadcast along the rows, and along the batch."""
    return [randn(2, 1, 7, 3), {"bias": randn(1, 7, 4, 3)}]


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "x",
    [
        pair(),
        pair((1, 0, 6), None),
        line(randn(2, 7, 7, 3), 2, 3, 4),
        Sharded(randn(2, 7, 7, 3), (2, (4, 3)), (1, (2, 5))),
    ],
)
def test_chunk_layer_on_any_cuts(ranks, x, grad):
    ranks.assert_matches_serial(in_chunks(mix, grad=grad), x, extras(), strict=True, stays_sharded=True)


def test_chunk_layer_aligns_inputs_that_are_cut_differently(ranks):
    bias = Sharded(randn(1, 7, 4, 3), (2, (1, 3)), (1, (1, 1, 5)))
    ranks.assert_matches_serial(in_chunks(mix), pair(), [randn(2, 1, 7, 3), {"bias": bias}], strict=True)


@pytest.mark.parametrize("wrap", [lambda y: (y, y[..., 0] > 0), lambda y: {"a": y, "b": {"c": y.sum(-2)}}])
def test_chunk_layer_with_several_outputs(ranks, wrap):
    layer = in_chunks(lambda x, extras: wrap(mix(x, extras)))
    ranks.assert_matches_serial(layer, pair(), extras(), strict=True, stays_sharded=True)


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("out", [pair(), pair((1, 6), (7, 0, 0)), None])
def test_chunk_layer_writes_into_out(ranks, out, adds):
    run = in_chunks(mix, _add_into_out=adds)
    ranks.assert_matches_serial(
        lambda x, extras, out: run(x, extras, x if out is None else out),
        pair(),
        extras(),
        out,
        strict=True,
        backward=False,
    )


def test_chunk_layer_on_plain_inputs_whose_layer_holds_a_sharded_tensor(ranks):
    def run(a, b):
        return chunk_layer(lambda a: a[:, None] * b, {"a": a}, 2, 1)

    ranks.assert_matches_serial(run, randn(7, 3), line(randn(7, 3), 0, 5, 2), strict=True, stays_sharded=True)


@pytest.mark.parametrize("chunk_size", [1, 16, 64])
def test_the_layer_is_called_once_and_nothing_is_sent(ranks, chunk_size):
    def body(mesh):
        x, rows = scattered(mesh, 1, 41, 41, 3), []

        def layer(x):
            rows.append(x.to_local().shape[1])
            return x + 1

        with st.domain_parallel(mesh), torch.no_grad(), collectives() as sent:
            out = chunk_layer(layer, {"x": x}, chunk_size, 2)
        assert out.spec == x.spec and not sent
        assert rows == [x.to_local().shape[1]]

    ranks.run(body, (2, 2))


def test_tuners_make_no_trial_runs_on_sharded_arguments(ranks):
    def body(mesh):
        trial, args = mock.Mock(), (scattered(mesh, 1, 5, 5, 2),)
        with st.domain_parallel(mesh):
            tuners = [importlib.import_module(name).ChunkSizeTuner() for name in (_adapters._OPENFOLD3, ESMFOLD)]
            assert [tuner.tune_chunk_size(trial, args, 32) for tuner in tuners] == [32, 32]
            assert not trial.called
            assert tuners[0].tune_chunk_size(trial, (torch.ones(1),), 32) == 32 and trial.called

    ranks.run(body, (2,))


@contextlib.contextmanager
def kernels_that_refuse():
    """Stands in for cuEquivariance, whose kernels need a GPU."""
    module = types.ModuleType(_adapters._CUEQUIVARIANCE)
    for name in ("triangle_attention", "triangle_multiplicative_update"):

        def kernel(*args, **kwargs):
            raise AssertionError("The kernel was called.")

        kernel.__signature__ = inspect.signature(getattr(cuequivariance, name))
        setattr(module, name, kernel)
    shard_utils.remove_adapters()
    sys.modules[module.__name__] = module
    try:
        with pytest.warns(UserWarning, match="cuequivariance_torch"):
            _adapters.install_adapters()
        yield
    finally:
        shard_utils.remove_adapters()
        del sys.modules[module.__name__]


def test_cuequivariance_calls_give_what_the_plain_path_does(ranks):
    def body(mesh):
        from boltz.model.layers.pairformer import PairformerNoSeqLayer

        torch.manual_seed(0)
        layer = randomised(PairformerNoSeqLayer(8, pairwise_head_width=4, pairwise_num_heads=2))
        z, mask = torch.randn(2, 7, 7, 8, requires_grad=True), (torch.rand(2, 7, 7) > 0.2).float()
        expected = layer(z, mask)
        sample = st.scatter_sample({"z": z, "mask": mask}, 0, mesh, {"z": (1, 2), "mask": (1, 2)})
        with kernels_that_refuse():
            actual = layer(sample["z"], sample["mask"], use_kernels=True)
            with pytest.raises(AssertionError, match="The kernel was called"):
                layer(z, mask, use_kernels=True)
        grads = [torch.autograd.grad(out.sin().sum(), x) for out, x in ((actual, sample["z"]), (expected, z))]
        assert_close(st.materialize((actual, grads[0])), (expected, grads[1]), rtol=1e-3, atol=1e-4)

    ranks.run(body, (2, 2))


def test_cuequivariance_attention_takes_lengths_and_adds_a_batch_dim():
    q, bias, lengths = randn(5, 2, 5, 3), randn(1, 2, 5, 5), torch.full((1, 5, 1, 1, 1), 3)
    expected = torch.nn.functional.scaled_dot_product_attention(q, q[:, :, :3], q[:, :, :3], bias[..., :3])[None]
    assert_close(cuequivariance.triangle_attention(q, q, q, bias, kv_lengths=lengths), expected)
    assert_close(cuequivariance.triangle_attention(q, q, q, bias, torch.arange(5) < 3), expected)
    with pytest.raises(NotImplementedError, match="return_aux"):
        cuequivariance.triangle_attention(q, q, q, bias, return_aux=True)


@pytest.mark.parametrize(
    "adapter", [a for a in _adapters.ADAPTERS if a.module != _adapters._CUEQUIVARIANCE], ids=lambda a: a.package
)
def test_the_recorded_fingerprints_are_those_of_the_tested_versions(adapter):
    helper = pytest.importorskip(adapter.module)
    for name in adapter.name.split("."):
        helper = getattr(helper, name)
    assert fingerprint(helper) == adapter.fingerprint


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Writes a library of two modules with an adapter for its helper, in which anything but 0 counts as sharded."""

    def write(source):
        (tmp_path / "origami.py").write_text(f"__version__ = '2.0'\n{source}")
        (tmp_path / "origami_model.py").write_text("from origami import helper as alias")
        importlib.invalidate_caches()

    adapter = Adapter("origami", "helper", lambda x, scale: ("ours", scale), "1.0", "0459d15b2527")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(_adapters, "ADAPTERS", [adapter])
    monkeypatch.setattr(_adapters.patching, "is_sharded", lambda call: bool(call[0][0]))
    yield write
    shard_utils.remove_adapters()
    for name in ("origami", "origami_model"):
        sys.modules.pop(name, None)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("imported_first", [False, True])
def test_a_helper_is_wrapped_under_all_its_names_until_removal(library, imported_first):
    library(HELPER.replace(":\n", ":  # Comments and docstrings do not count.\n    '''Help.'''\n"))
    if imported_first:
        importlib.import_module("origami_model")
    for _ in range(2):
        _adapters.install_adapters()
        _adapters.install_adapters()
        model = importlib.import_module("origami_model")
        assert [model.alias(0), model.alias(1), model.alias(1, 5)] == [("theirs", 2), ("ours", 2), ("ours", 5)]
        shard_utils.remove_adapters()
        assert model.alias is sys.modules["origami"].helper and not isinstance(model.alias, wrapt.FunctionWrapper)


def test_removal_cancels_a_pending_adapter(library):
    library(HELPER)
    _adapters.install_adapters()
    shard_utils.remove_adapters()
    assert importlib.import_module("origami").helper(1) == ("theirs", 2)


@pytest.mark.parametrize(
    ("source", "problem", "runs"),
    [
        (HELPER.replace("=2", "=3"), "has changed", "ours"),
        (HELPER.replace("=2", "=2, bias=None"), "not adapted", "theirs"),
        (HELPER.replace("(x", "(tensor"), "not adapted", "theirs"),
    ],
)
def test_a_changed_helper_gets_a_warning_that_names_both_versions(library, source, problem, runs):
    library(source)
    _adapters.install_adapters()
    with pytest.warns(UserWarning, match=rf"tested with origami 1\.0, and 2\.0 is installed.*{problem}"):
        module = importlib.import_module("origami")
    assert module.helper(1)[0] == runs


def test_installing_adapters_imports_no_library():
    script = (
        "import sys; from shard_utils._adapters import *; install_adapters();"
        "sys.exit(any(adapter.package in sys.modules for adapter in ADAPTERS))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0

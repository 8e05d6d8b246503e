"""The Triton kernels: in Triton's interpreter, compiled for each architecture, and on a GPU if there is one."""

import importlib.util
import mmap
import multiprocessing
import os
import re
import types
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import shard_utils as su
import shardtensor as st
from shard_utils._kernels import triton_backends
from shard_utils._kernels.draws import Draw
from shardtensor._rules import random
from shardtensor._rules.random import Below, Unit
from shardtensor.testing import Sharded, assert_matches_serial
from tests.algorithms import test_fusion as models
from tests.kernels import cases
from tests.samples import LocalOps, pair, randn
from tests.streaming.sizes import tiny_blocks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
on_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
PLACES = [
    ("cpu", torch.float32),
    ("cpu", torch.float16),
    *(pytest.param("cuda", dtype, marks=on_gpu) for dtype in (torch.float32, torch.float16, torch.bfloat16)),
]
BACKENDS = {
    "attention": triton_backends.ATTENTION,
    "outer_projection": triton_backends.OUTER_PROJECTION,
    "draw": triton_backends.DRAW,
}
#: Bytes of shared memory that one block may use.
SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024, 100: 227 * 1024}


@pytest.fixture(scope="module")
def run():
    """Runs a function for a device. Triton picks its interpreter on import, so the CPU's needs a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as interpreter:

        def call(device, function, *args):
            if device == "cuda":
                return function(*args)
            with mock.patch.dict(os.environ, TRITON_INTERPRET="1", OMP_NUM_THREADS="1"):
                return interpreter.submit(function, *args).result()

        yield call


def _assert_right(name, dtype, device):
    form = cases.FORMS[name](dtype)
    cases.assert_right(BACKENDS[form.kernel], form, device)


def _with_attention(check, *args):
    check(triton_backends.ATTENTION, *args)


@pytest.mark.parametrize(("device", "dtype"), PLACES)
@pytest.mark.parametrize("name", cases.FORMS)
def test_values_and_gradients(run, name, device, dtype):
    run(device, _assert_right, name, dtype, device)


@pytest.mark.parametrize(("device", "dtype"), PLACES)
@pytest.mark.parametrize("check", [cases.assert_halves_merge, cases.assert_mask_bias_absorbs_logits])
def test_statistics(run, check, device, dtype):
    run(device, _with_attention, check, dtype, device)


def _far_apart(name, device):
    """One dim of each operand is spread over more than 2**31 elements. On a CPU, untouched pages cost nothing."""
    form, length = cases.FORMS[name](torch.float16), 2**31 + 2**29
    dim = 1 if name == "outer" else -2
    if device == "cpu":
        memory = torch.frombuffer(mmap.mmap(-1, 2 * length), dtype=torch.float16)
    else:
        memory = torch.empty(length, dtype=torch.float16, device=device)
    tensors = form.examples(torch.device(device))[0]
    for place, tensor in enumerate(tensors[: 2 if name == "outer" else 3]):
        rows = tensor.movedim(dim, 0).contiguous()
        # The launcher would copy rows that are not aligned.
        strides = ((2**31 + 2**28) // (len(rows) - 1) // 8 * 8, *rows.stride()[1:])
        spread = memory.as_strided(rows.shape, strides, 8192 * place).copy_(rows)
        tensors[place] = spread.movedim(0, dim)
    cases.assert_right(BACKENDS[form.kernel], form, device, tensors)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_gpu)])
@pytest.mark.parametrize("name", ["triangle", "outer"])
def test_offsets_are_64_bit(run, name, device):
    run(device, _far_apart, name, device)


def _models_on(mesh):
    lengths = [5, 0, 2]
    z, bias = (Sharded(pair(lengths, None, 4, batch=1).whole.float(), (1, lengths)) for _ in "zb")
    m = Sharded(randn(1, 3, 7, 4).float(), (2, lengths))
    with su.kernel_backend("triton") as calls:
        assert_matches_serial(mesh, models.ending_node, z, bias, rtol=1e-4, atol=1e-4)
        assert_matches_serial(mesh, models.outer_by_matmul, m, randn(3, 16).float(), rtol=1e-4, atol=1e-4)
    return dict(calls)


def _interpreted_models():
    return st.launch(lambda: _models_on(st.init_meshes(3).domain), 3)


def test_unmodified_models_reach_the_kernels(run):
    assert run("cpu", _interpreted_models) == [{("attention", "triton"): 1}] * 3


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_unmodified_models_reach_the_kernels_on_a_gpu(ranks):
    assert ranks.run(_models_on, (3,)) == [{("attention", "triton"): 1}] * 3


@mock.patch.object(random, "LARGE", 1)
def _draws():
    """Values by each backend, and the ops and launches of one dropout."""
    launcher = importlib.import_module("shard_utils._kernels.triton_launch")
    z = Sharded(torch.ones(1, 23, 23, 8), (1, [23])).on(st.init_meshes(1, stream_alone=True).domain)
    found = []
    for backend in ("torch", "triton"):
        with su.kernel_backend(backend), st.domain_parallel(z.device_mesh), tiny_blocks(2**13):
            torch.manual_seed(0)
            drawn = torch.rand_like(z), torch.rand_like(z.half()), F.dropout(z, 0.3), torch.native_dropout(z, 0.1, True)
            found.append(st.materialize(drawn))
    with su.kernel_backend("triton"), tiny_blocks(2**20):
        for _ in range(2):  # The first makes the plans.
            with LocalOps() as ops, mock.patch.object(launcher, "launch") as launch, st.domain_parallel(z.device_mesh):
                torch.native_dropout(z, 0.1, True)[0].to_local()
    return found, [name for name, _ in ops.calls], launch.call_count


def _launched_draws():
    return st.launch(_draws, 1)[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_gpu)])
def test_a_dropouts_mask_is_one_kernel_that_gives_the_same_bits(run, device):
    (expected, actual), ops, launches = run(device, _launched_draws)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert (ops, launches) == (["randint", "native_dropout_backward"], 1)


def test_draws_compile_once_for_any_shape_and_probability():
    def calls(form):
        key, *offsets = form.examples(torch.device("cpu"))[0]
        return [[key, *offsets], [key, offsets[0][1:2], offsets[1][:, 1:], offsets[2][..., :16]]]

    forms = [Draw(torch.bool, 3, Below(threshold)) for threshold in (1, 2**52)] + [Draw(torch.bfloat16, 3, Unit(8))]
    assert len({binary.hash for binary in compiled_for(90, forms, calls)}) == 2


def compiled_for(architecture, forms, calls=lambda form: form.examples(torch.device("cpu"))[:1]):
    """Each kernel that the forms launch, compiled with the launcher's own arguments."""
    import triton
    from triton.backends.compiler import GPUTarget

    driver = types.SimpleNamespace(
        get_current_device=lambda: -architecture,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    binaries = []

    def build(kernel, *args, grid, warmup, **options):
        binaries.append(original(kernel, *args, grid=grid, warmup=True, **options))

    original = triton.JITFunction.run
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", build),
    ):
        for form, tensors in [(each, tensors) for each in forms for tensors in calls(each)]:
            backend = BACKENDS[form.kernel]
            outputs = backend.forward(form, tensors)
            backend.backward(form, tensors, outputs[0], outputs)
    return binaries


@pytest.mark.parametrize("architecture", SHARED_MEMORY)
@pytest.mark.parametrize(
    ("dtype", "width"),
    [
        (torch.bfloat16, 32),
        *(
            pytest.param(*each, marks=pytest.mark.sweep)
            for each in ((torch.float32, 32), (torch.float32, 128), (torch.float16, 128))
        ),
    ],
)
def test_kernels_compile_for_tensor_cores_and_fit(architecture, dtype, width):
    forms = [cases.FORMS["triangle"](dtype)._replace(widths=(width, width)), cases.FORMS["outer"](dtype)]
    binaries = compiled_for(architecture, forms)
    assert len(binaries) == 5
    for binary in binaries:
        assert binary.asm["cubin"] and f".target sm_{architecture}" in binary.asm["ptx"]
        assert re.search(r"\bmma\b|wgmma", binary.asm["ptx"])
        assert binary.metadata.shared <= SHARED_MEMORY[architecture]


def _other_shapes(form):
    """Lengths of 1 and of 16, other strides, and tensors that start at odd addresses."""
    for batch, rows, queries, keys in ((1, 1, 1, 1), (1, 16, 32, 16), (3, 1, 5, 1), (1, 2, 1, 48)):
        if form.kernel == "attention":
            width = form.widths[0]
            shapes = [(batch, rows, n, width) for n in (queries, keys, keys)]
            shapes += [(1, rows, queries, keys), (batch, 1, 1, keys)]
        else:
            left, right, out = form.widths
            shapes = [
                (batch, rows, queries, left),
                (batch, rows, keys, right),
                (out, left, right),
                (batch, queries, keys),
            ]
        dtypes = [tensor.dtype for tensor in form.examples(torch.device("cpu"))[0]]
        for layout in (
            lambda x: x,
            lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
            lambda x: x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x),
        ):
            yield [layout(randn(*shape).to(dtype)) for shape, dtype in zip(shapes, dtypes, strict=True)]


def test_the_binaries_that_are_checked_serve_all_lengths_and_strides():
    forms = [cases.FORMS["triangle"](torch.bfloat16)._replace(widths=(32, 32)), cases.FORMS["outer"](torch.bfloat16)]
    checked = compiled_for(90, forms)
    assert {binary.hash for binary in compiled_for(90, forms, _other_shapes)} == {binary.hash for binary in checked}


def test_a_bias_reaches_the_kernel_with_adjacent_keys_and_is_not_copied_for_each_row():
    launcher, form = (
        importlib.import_module("shard_utils._kernels.triton_launch"),
        cases.FORMS["triangle"](torch.float16),
    )
    q, k, v, bias, mask = form.examples(torch.device("cpu"))[0]
    with mock.patch.object(launcher, "launch") as launch:
        launcher.attention(form, [q, k, v, bias.expand(2, -1, -1, -1), mask])
    given = launch.call_args.args[6][1][0][0][0]
    assert bias.stride(-1) > 1 and given.stride() == (0, 19 * 72, 72, 1) and torch.equal(given[:1], bias)


def _assert_right_on_other_shapes(name, device):
    form = cases.FORMS[name](torch.float32)
    for *tensors, last in _other_shapes(form):
        last = last.abs() + 1 if name == "outer" else last & (torch.rand(last.shape) < 0.5)
        cases.assert_right(BACKENDS[form.kernel], form, device, [tensor.to(device) for tensor in (*tensors, last)])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_gpu)])
@pytest.mark.parametrize("name", ["triangle", "outer"])
def test_lengths_of_one_and_odd_strides(run, name, device):
    run(device, _assert_right_on_other_shapes, name, device)


@pytest.mark.sweep
@pytest.mark.parametrize("name", cases.FORMS)
def test_every_form_compiles(name):
    assert all(binary.asm["cubin"] for binary in compiled_for(90, [cases.FORMS[name](torch.float16)]))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_every_installed_backend_passes_its_check_on_this_gpu():
    checks = su.check_kernels("cuda")
    assert [check for check in checks if check.status == "failed"] == []
    assert any(check.backend == "triton" and check.status == "passed" for check in checks)

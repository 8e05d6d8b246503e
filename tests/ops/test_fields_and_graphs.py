"""FFTs, sorting, sparse products and lists of pairs: right, with right gradients, and never gathered."""

import copy
import functools

import pytest
import torch
from torch import fft, nn
from torch.nn.modules._functions import SyncBatchNorm
from torch.testing import assert_close

import shardtensor as st
from shardtensor.testing import Sharded, assert_matches_serial
from tests.meter import meter
from tests.samples import line, pair, randn, scattered

TRANSFORMS = [
    lambda z: fft.fft(z).abs(),
    lambda z: fft.ifft(z, n=10, dim=1, norm="forward"),
    lambda z: fft.fftshift(fft.fftn(z, norm="ortho")),
    lambda z: fft.rfft2(z, dim=(2, 1)),
    lambda z: fft.irfft2(fft.rfft2(z, dim=(1, 2)) * 1j, s=(6, 7), dim=(1, 2)),
    lambda z: fft.irfftn(fft.rfftn(z, norm="forward").conj(), s=z.shape, norm="ortho"),
    lambda z: fft.hfft2(fft.ihfft2(z, dim=(1, 2)), dim=(1, 2)),
]
SORTS = [
    lambda z: z.sort(1),
    lambda z: z.round().sort(dim=2, descending=True, stable=True),
    lambda z: z.argsort(2),
    lambda z: z.median(1),
    lambda z: z.where(z > -1, torch.nan).nanmedian(2, keepdim=True),
    lambda z: z.kthvalue(3, 2),
    lambda z: z.round().mode(1),
    lambda z: (z.median(), z.nanmedian()),
    lambda z: z.quantile(0.3, dim=1),
    lambda z: torch.searchsorted(z[..., 0].sort().values, z[..., 1].contiguous()),
    lambda z: torch.searchsorted(torch.arange(-2.0, 2), z),
]


@pytest.mark.parametrize("function", TRANSFORMS + SORTS)
def test_transforms_and_sorts_along_cut_dims_match_serial(ranks, function):
    ranks.assert_matches_serial(function, pair(), strict=True)
    ranks.assert_matches_serial(function, pair(rows=(4, 0, 3), cols=None, width=6), strict=True)


@pytest.mark.parametrize("function", [TRANSFORMS[1], TRANSFORMS[4], TRANSFORMS[5], SORTS[1], SORTS[4], *SORTS[5:8]])
def test_large_tensors_which_move_in_slices_match_serial(ranks, function):
    ranks.assert_matches_serial(function, pair(rows=(99, 32), cols=(0, 131), width=9, batch=1), strict=True)


def share(mesh, function, x):
    """The ranks' peak memory, added up, over that of one process."""
    peaks = []
    for operand in (x.full_tensor(), x):
        operand.requires_grad_()
        with st.domain_parallel(mesh, strict=True) if operand is x else torch.enable_grad(), meter() as reading:
            function(operand).abs().square().sum().backward()
        peaks.append(reading.peak)
    return peaks[1] * mesh.size() / peaks[0]


def random_graph(rows, columns, entries):
    index = torch.stack([torch.randint(rows, (entries,)), torch.randint(columns, (entries,))])
    return torch.sparse_coo_tensor(index, randn(entries), (rows, columns)).coalesce()


@pytest.mark.parametrize(
    ("function", "shape", "dims", "most"),
    [
        (lambda x: fft.irfft2(fft.rfft2(x)), (600, 600), (0, 1), 2.3),
        (lambda x: x.median(0).values, (600, 600), (0, 1), 3),
        (lambda x: x.median(), (600, 600), (0, 1), 1.2),
        (lambda x: x.detach().sort().values.requires_grad_(), (400_000,), (0,), 2.5),
        (functools.partial(torch.sparse.mm, random_graph(9000, 9000, 9000).float()), (9000, 64), (0,), 1.5),
    ],
    ids=["image", "medians", "median", "long row", "random graph"],
)
def test_each_rank_needs_about_its_share_of_memory(ranks, function, shape, dims, most):
    mesh_shape = (2, 2) if len(dims) > 1 else (4,)
    shares = ranks.run(lambda mesh: share(mesh, function, scattered(mesh, *shape, dims=dims)), mesh_shape)
    assert max(shares) < most


def long_rows(count, dtype):
    """With many ties, and for floats, infinities and a few NaN."""
    values = (torch.randn(count, 2**20 // dtype.itemsize + 5) * 30).round().to(dtype)
    if dtype.is_floating_point:
        values[0, [7, -3]], values[:, 9], values[:, -9] = torch.nan, torch.inf, -torch.inf
    return values


@pytest.mark.parametrize(("count", "dtype"), [(2, torch.float64), (1, torch.int64), (1, torch.float32)])
def test_ranks_share_rows_that_are_too_few_to_deal_out(ranks, count, dtype):
    def run(x):
        picked = [x.kthvalue(k).values for k in (1, 1000, x.shape[1])]
        return (
            x.sort(stable=True),
            x.T.sort(dim=0, descending=True, stable=True),
            x.median(1),
            x.nanmedian(1, True),
            x.nanmedian(),
            picked,
        )

    x = long_rows(count, dtype)
    ranks.assert_matches_serial(run, line(x, 1, x.shape[1] - 9, 0, 9), backward=False, strict=True)


def test_a_long_row_is_sorted_on_a_mesh_with_replicas(ranks):
    x = long_rows(1, torch.float64)[0]
    ranks.assert_matches_serial(lambda x: x.sort(stable=True), Sharded(x, None, (0, (9, len(x) - 9))), strict=True)


PRODUCTS = [
    torch.sparse.mm,
    lambda a, x: a @ x,
    lambda a, x: torch.mm(a.detach().to_sparse_csr(), x),
    lambda a, x: x.T @ a.detach().t(),
    lambda a, x: torch.mv(a.detach(), x[:, 0]),
    lambda a, x: torch.sparse.mm(a.to_sparse_csr(), x),
    lambda a, x: torch.sparse.mm(a.to_sparse_csr(), x, "amax"),
    lambda a, x: torch.sparse.addmm(x[:5], a, x, beta=2, alpha=3),
    lambda a, x: torch.bmm(torch.stack([a.detach()] * 2), torch.stack([x, x * 2])),
]


@pytest.mark.parametrize("product", PRODUCTS)
def test_sparse_products_match_serial_with_learnt_edge_weights(ranks, product):
    graph = random_graph(5, 7, 12)
    index = graph.indices()

    def run(weights, x):
        return product(torch.sparse_coo_tensor(index, weights, (5, 7)), x)

    for x in (line(randn(7, 4), 0, 4, 0, 3), Sharded(randn(7, 2), (0, (5, 2)), (1, (0, 2)))):
        ranks.assert_matches_serial(run, graph.values(), x, strict=True, stays_sharded=True)


@pytest.mark.parametrize("list_pairs", [torch.triu_indices, torch.tril_indices])
def test_a_list_of_pairs_is_born_sharded(ranks, list_pairs):
    def body(mesh):
        for offset, dtype in ((1, torch.int64), (-3, torch.int32), (900, torch.int64), (-900, torch.int64)):
            with st.domain_parallel(mesh, strict=True):
                pairs = list_pairs(700, 700, offset, dtype=dtype)
            assert_close(st.materialize(pairs), list_pairs(700, 700, offset, dtype=dtype))
            assert not pairs.numel() or pairs.to_local().numel() <= pairs.numel() / 4 + 2

    ranks.run(body, (2, 2))


def test_boltzs_steering_over_all_pairs_of_atoms_stays_sharded(ranks):
    def body(mesh):
        from boltz.model.potentials.potentials import VDWOverlapPotential

        torch.manual_seed(0)
        atoms = 600
        features = {
            "atom_to_token": nn.functional.one_hot(torch.arange(atoms) // 20)[None],
            "asym_id": torch.arange(30)[None] // 10,
            "atom_pad_mask": torch.arange(atoms)[None] < atoms - 5,
            "ref_element": nn.functional.one_hot(torch.randint(6, 9, (1, atoms)), 128),
            "connected_chain_index": torch.tensor([[[0], [1]]]),
            "coords": torch.randn(2, atoms, 3) * 8,
        }

        def steer(features):
            with meter() as reading:
                arguments = features["coords"], features, {"buffer": 0.225}
                results = VDWOverlapPotential().compute(*arguments), VDWOverlapPotential().compute_gradient(*arguments)
            return results, reading.peak

        expected, serial = steer(features)
        dims = dict.fromkeys(("atom_to_token", "atom_pad_mask", "ref_element", "coords"), (1,))
        sharded = st.scatter_sample(features, 0, mesh, dims)
        with st.domain_parallel(mesh, strict=True):
            actual, peak = steer(sharded)
        assert_close(st.materialize(actual), expected, rtol=1e-4, atol=1e-4)
        return peak * mesh.size() / serial

    shares = ranks.run(body, (4,))
    assert max(shares) < 1.6


def test_sync_batch_norm_pools_the_replicas_whole_samples(ranks):
    whole, norm = randn(3, 4, 7) * 3 + 5, nn.BatchNorm1d(4, dtype=torch.float64)
    nn.init.normal_(norm.weight)

    def body(mesh):
        ours, rows = copy.deepcopy(norm), [slice(0, 1), slice(1, 3)][mesh["row"].get_local_rank()]
        x = line(whole[rows], 2, 7, 0).on(mesh["col"]).requires_grad_()
        state = ours.weight, ours.bias, ours.running_mean, ours.running_var, ours.eps, ours.momentum
        with st.domain_parallel(mesh["col"], strict=True):  # The module itself refuses to run on a CPU.
            y = SyncBatchNorm.apply(x, *state, mesh.get_group("row"), 2)
            y.sin().sum().backward()
        (expected := norm(whole.requires_grad_())).sin().sum().backward()
        for parameter in ours.parameters():
            torch.distributed.all_reduce(parameter.grad, group=mesh.get_group("row"))
        assert_close(st.materialize((y, x.grad)), (expected[rows], whole.grad[rows]))
        assert_close((ours.weight.grad, ours.bias.grad), (norm.weight.grad, norm.bias.grad))
        assert_close((ours.running_mean, ours.running_var), (norm.running_mean, norm.running_var))

    ranks.run(body, (2, 2))


@pytest.mark.cpu
def test_cudnns_grid_sampler_keeps_the_points_sharded_in_backward(ranks):
    def kernel(image, points, grad):
        return torch.ops.aten.grid_sampler_2d_backward(grad, image, points, 0, 0, True, [True, True])

    arguments = randn(2, 3, 4, 4), line(randn(2, 7, 5, 2), 1, 4, 0, 3), line(randn(2, 3, 7, 5), 2, 4, 0, 3)

    def body(mesh):
        with torch.library._scoped_library("aten", "IMPL") as library:  # Only CUDA has a kernel.
            library.impl("cudnn_grid_sampler_backward", kernel, "CPU")
            assert_matches_serial(
                mesh, torch.ops.aten.cudnn_grid_sampler_backward, *arguments, backward=False, strict=True
            )

    ranks.run(body, (3,))

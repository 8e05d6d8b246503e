import collections
import dataclasses
from collections import deque

import pytest
import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close

import shardtensor as st
from tests.meter import meter
from tests.samples import assert_works

PAIR = torch.arange(98.0).view(1, 7, 7, 2)
Point = collections.namedtuple("Point", "x label")


@dataclasses.dataclass(frozen=True)
class Template:
    distances: torch.Tensor
    name: str


def on_source(value, source=0):
    return value if dist.get_rank() == source else None


def test_cuts_are_balanced_unless_sizes_picks_them(ranks):
    def body(mesh):
        balanced = st.scatter_tensor(on_source(PAIR, 4), 4, mesh, [Shard(1), Shard(2)], PAIR.shape, torch.float64, True)
        chosen = st.scatter_tensor(on_source(PAIR), 0, mesh, [Replicate(), Shard(2)], sizes=[6, 0, 1])
        assert balanced.is_leaf and balanced.requires_grad
        assert_close(st.materialize([balanced, chosen]), [PAIR.double(), PAIR])
        return balanced.to_local().shape[1:3], chosen.to_local().shape[2]

    assert ranks.run(body, (2, 3)) == [((r, c), n) for r in (4, 3) for c, n in zip((3, 2, 2), (6, 0, 1), strict=True)]


def test_other_ranks_never_hold_the_whole(ranks):
    def body(mesh):
        whole = on_source(torch.zeros(256, 256, 4))
        with meter() as there:
            x = st.scatter_tensor(whole, 0, mesh, [Shard(0), Shard(1)])
        with meter() as back:
            returned = st.materialize({"x": x, "n": 3}, dst=0)
        assert returned["n"] == 3 and (returned["x"] is None) == (dist.get_rank() != 0)
        return max(there.peak, back.peak) / 2**20, there.sent / 2**20

    (_, sent), *others = ranks.run(body, (2, 2))
    assert sent < 0.8 and all(peak <= 0.51 for peak, _ in others)


def test_a_tensor_of_many_rounds_arrives_whole(ranks):
    def body(mesh):
        from unittest import mock

        with mock.patch("shardtensor._communication.dealing._ROUND", 1):
            x = st.scatter_tensor(on_source(PAIR, 1), 1, mesh, [Shard(1)], sizes=[3, 0, 4])
        assert_close(st.materialize(x, dst=2), on_source(PAIR, 2))

    ranks.run(body, (3,))


def test_nested_samples_keep_their_types(ranks):
    def body(mesh):
        sample = {
            "pair": PAIR,
            "templates": [Template(PAIR + 1, "a"), Template(PAIR + 2, "b")],
            "batch": TensorDict({"mask": torch.ones(1, 7), "weight": torch.ones(1)}, batch_size=[1]),
            "point": Point(torch.tensor(2.0), None),
            "meta": {"pair": "a description", "empty": torch.zeros(0, 3)},
        }
        dims = {"pair": (1, 2), "distances": (-3, -2), ("batch", "mask"): (1,)}
        got = st.scatter_sample(on_source(sample), 0, mesh, dims)
        assert got["pair"].placements == got["templates"][1].distances.placements == (Shard(1), Shard(2))
        assert got["batch"]["mask"].placements == (Shard(1), Replicate())
        assert type(got["batch"]["weight"]) is type(got["point"].x) is torch.Tensor
        whole = st.materialize(got)
        assert isinstance(whole["batch"], TensorDict) and type(whole["batch"]["mask"]) is torch.Tensor
        assert_close((whole["templates"][1].distances, whole["point"].x), (PAIR + 2, torch.tensor(2.0)))
        assert (whole["templates"][1].name, whole["meta"]["pair"], whole["meta"]["empty"].shape) == (
            "b",
            "a description",
            (0, 3),
        )

    ranks.run(body, (2, 2))


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        ({"other": PAIR}, "missing the key 'pair'"),
        ({"pair": torch.zeros(3, 3)}, "'pair'.*too few dims"),
        ({"pair": "text"}, "'pair'.*str"),
        ({"pair": None}, "'pair'.*NoneType"),
        ({"pair": [[1.0]]}, "'pair.*float"),
        ({"pair": PAIR.to_sparse()}, "'pair'.*dense"),
        ({"pair": PAIR, "callback": lambda: 0}, "'callback'.*pickled"),
        (None, "sample is None"),
    ],
)
def test_a_bad_sample_raises_the_same_on_every_rank(ranks, sample, cause):
    def body(mesh):
        with pytest.raises(st.ShardingError, match=cause) as caught:
            st.scatter_sample(on_source(sample), 0, mesh, {"pair": (1, 2)})
        assert_works(mesh)
        return str(caught.value)

    assert len(set(ranks.run(body, (3,)))) == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sizes": [3, 3]}, "add up to 7"),
        ({"sizes": [8, -1]}, "none negative"),
        ({"sizes": [7]}, "give 2 lengths"),
        ({"sizes": {"depth": [3, 4]}}, "sizes="),
        ({"global_shape": (7, 7)}, "global_shape"),
        ({"global_src": 5}, "not on the mesh"),
        ({"placements": [Shard(4)]}, "does not have"),
        ({"placements": [Shard(1), Shard(2)]}, "one placement for each"),
        ({"tensor": None}, "NoneType"),
    ],
)
def test_bad_arguments_raise_the_same_on_every_rank(ranks, options, cause):
    def body(mesh):
        arguments = {"tensor": on_source(PAIR), "global_src": 0, "mesh": mesh, "placements": [Shard(1)]}
        with pytest.raises(st.ShardingError, match=cause) as caught:
            st.scatter_tensor(**(arguments | options))
        assert_works(mesh)
        return str(caught.value)

    assert len(set(ranks.run(body, (2,)))) == 1


def test_materialize_resolves_losses_and_nested_metrics(ranks):
    def metrics(z):
        per_sample = TensorDict({"rows": {"worst": z.amax((2, 3))}, "mean": z.mean((1, 2, 3))}, [len(z)], names=["b"])
        return {"loss": z.square().mean(), "per sample": per_sample, "parts": deque([(z.sum(), 3)], 5)}

    def body(mesh):
        got = st.materialize(metrics(st.scatter_sample(on_source([PAIR]), 0, mesh, {0: (1, 2)})[0]))
        assert type(got["loss"]) is type(got["per sample"]["rows", "worst"]) is torch.Tensor
        assert got["per sample"]["rows"].names == ["b"] and type(got["parts"][0][0]) is torch.Tensor
        assert_close(got, metrics(PAIR))

    ranks.run(body, (2, 2))

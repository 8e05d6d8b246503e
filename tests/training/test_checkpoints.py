"""Checkpoints, across meshes and after accidents."""

import json
import os
import signal
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close

import shardtensor as st
from shardtensor import checkpoint
from shardtensor.checkpoint import CheckpointError, RandomState
from shardtensor.data import read_array, seed_replica
from tests.meter import meter
from tests.samples import assert_works, pair, scattered
from tests.training.setups import WRAPPERS, Job, build, sample, shard_table, whole
from tests.training.test_data import draws

PAIR = pair()


def views(z):
    """Each way in which a ShardTensor can hold its values."""
    return {
        "tiles": z,
        "transposed": z.transpose(1, 2),
        "interleaved": z.flatten(0, 2),
        "indirect": z[:, 6],
        "deferred": torch.einsum("bikc,bjlc->bijkl", z, z),
        "empty": z[:, :0],
        "scalar": z.sum(),
    }


def test_torchs_own_save_and_load_take_shardtensors(ranks, tmp_path):
    def save(mesh):
        dcp.save(views(PAIR.on(mesh)), checkpoint_id=tmp_path)

    def load(mesh):
        z = st.scatter_tensor(torch.zeros_like(PAIR.whole), 0, mesh, [Shard(2)], sizes=[0, 6, 1])
        state = {name: torch.empty_like(view) for name, view in views(z).items()}
        dcp.load(state, checkpoint_id=tmp_path, process_group=mesh.get_group())
        assert_close(st.materialize(state), views(PAIR.whole))
        with pytest.raises(dcp.CheckpointException, match="empty_like"):
            dcp.load({"indirect": z[:, :, 0]}, checkpoint_id=tmp_path, process_group=mesh.get_group())

    ranks.run(save, (2, 3))
    ranks.run(load, (3,))
    plain = {name: torch.empty_like(view) for name, view in views(PAIR.whole).items()}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(plain, checkpoint_id=tmp_path)
    assert_close(plain, views(PAIR.whole))


def test_torchs_own_async_save(ranks, tmp_path):
    def body(mesh):
        z = scattered(mesh, 1, 256, 256, 8)
        expected = z.full_tensor()
        with meter() as reading:
            saving = dcp.async_save({"z": z}, checkpoint_id=tmp_path)
        z.zero_()
        saving.result()
        dcp.load({"z": z}, checkpoint_id=tmp_path)
        assert torch.equal(z.full_tensor(), expected) and reading.largest <= z.nbytes / 4

    ranks.run(body, (2, 3))


def make(job, wrapper):
    model = build()
    model.unused = nn.Parameter(torch.ones(3, dtype=torch.float64), requires_grad=False)
    if job:
        model = WRAPPERS[wrapper](shard_table(model, job), job)
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.05, eps=1e-3)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimiser, [1, 3])
    return {"model": model, "optimiser": optimiser, "schedule": schedule, "step": 0}


def train(state, until, job=None):
    """Two samples a step, however many replicas there are."""
    losses = []
    for step in range(state["step"], until):
        numbers = [2 * step, 2 * step + 1][job.replica :: job.replicas] if job else [2 * step, 2 * step + 1]
        state["optimiser"].zero_grad()
        for number in numbers:
            loss = state["model"](**(job.scatter(sample(number)) if job else sample(number)))
            (loss / len(numbers)).backward()
            losses.append((number, loss.item()))
        state["optimiser"].step()
        state["schedule"].step()
    state["step"] = until
    return losses


def test_a_run_resumed_on_other_meshes_and_wrappers_continues_the_curve(ranks, tmp_path):
    def leg(wrapper, until, mesh):
        job = Job(mesh)
        state = make(job, wrapper)
        if until > 2:
            state = checkpoint.load(tmp_path, state, mesh=mesh)
        losses = train(state, until, job)
        with torch.no_grad():
            state["model"](**job.scatter(sample(0)))  # Validation leaves FSDP's root gathered.
        checkpoint.save(tmp_path, state, mesh=mesh)
        return losses

    losses = ranks.run(lambda mesh: leg("fsdp over data", 2, mesh), (2, 2))
    losses += ranks.run(lambda mesh: leg("ddp over data", 3, mesh), (1, 2, 2))
    losses += ranks.run(lambda mesh: leg("fsdp over all", 4, mesh), (2, 3))
    resumed = checkpoint.load(tmp_path, make(None, None))
    losses.append(train(resumed, 5))
    expected = train(straight := make(None, None), 5)
    assert_close(dict(loss for rank in losses for loss in rank), dict(expected))
    assert_close(resumed["model"].state_dict(), straight["model"].state_dict())
    assert len(list(tmp_path.iterdir())) == 2


def test_torchs_own_state_dict_helpers_take_a_model_with_a_sharded_table(ranks, tmp_path):
    def leg(wrapper, until, mesh):
        job = Job(mesh)
        state = make(job, wrapper)
        parts = state["model"], state["optimiser"]
        if until > 1:
            saved = dict(zip(("model", "optimiser"), get_state_dict(*parts), strict=True))
            dcp.load(saved, checkpoint_id=tmp_path, process_group=job.group)
            set_state_dict(*parts, model_state_dict=saved["model"], optim_state_dict=saved["optimiser"])
            state["schedule"].last_epoch = state["step"] = 1
        train(state, until, job)
        saved = dict(zip(("model", "optimiser"), get_state_dict(*parts), strict=True))
        dcp.save(saved, checkpoint_id=tmp_path, process_group=job.group)
        return whole(saved["model"]["table"])

    ranks.run(lambda mesh: leg("ddp over all", 1, mesh), (1, 3))
    table = ranks.run(lambda mesh: leg("fsdp over data", 2, mesh), (2, 2))[0]
    train(straight := make(None, None), 2)
    assert_close(table, straight["model"].table)


def test_each_replica_gets_its_random_state_back_on_any_mesh(ranks, tmp_path):
    def save(mesh):
        seed_replica(1, data := Job(mesh).data)
        checkpoint.save(tmp_path, {"random": RandomState(data)}, mesh=mesh)
        return draws()

    def load(mesh):
        checkpoint.load(tmp_path, {"random": RandomState(Job(mesh).data)})
        return draws()

    saved, loaded = ranks.run(save, (2, 2)), ranks.run(load, (3, 2))
    assert loaded[:4] == saved and loaded[4] == loaded[5] and loaded[4] not in saved
    with torch.random.fork_rng():
        checkpoint.load(tmp_path, {"random": RandomState()})
        assert draws() == saved[0]


def test_a_large_output_is_saved_as_tiles_with_no_gather_and_read_in_slices(ranks, tmp_path):
    def save(mesh):
        z = scattered(mesh, 1, 256, 256, 8)
        with meter() as reading:
            checkpoint.save(tmp_path, {"out": {"z": z, 3: [], "name": "1ubq"}}, mesh=mesh)
        assert reading.largest <= z.nbytes / 4 and reading.sent < z.nbytes / 20
        return st.materialize(z, dst=0)

    z = ranks.run(save, (2, 2))[0]
    saved = checkpoint.open_tensor(tmp_path, "out.z")
    assert (saved.shape, saved.dtype) == (z.shape, z.dtype)
    for index in [(0, slice(100, 200), slice(120, None, 7)), (..., -1), (0, slice(5, 5)), 0]:
        assert_close(saved[index], z[index])
    out = checkpoint.load(tmp_path)["out"]
    assert torch.equal(out.pop("z"), z) and out == {3: [], "name": "1ubq"}
    read = ranks.run(lambda mesh: whole(read_array(saved, mesh, [Replicate(), Shard(2)])[:, 0]), (1, 3))
    assert_close(read[0], z[:, 0])


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*/__1_0.distcp", lambda file: os.truncate(file, file.stat().st_size - 9)),
        ("*/__1_0.distcp", lambda file: file.write_bytes(bytes(file.stat().st_size))),
        ("*/__1_0.distcp", os.remove),
        ("*/.metadata", lambda file: os.truncate(file, 50)),
        ("checkpoint.json", lambda file: os.truncate(file, 9)),
    ],
    ids=["truncated", "overwritten", "missing", "index", "manifest"],
)
def test_a_damaged_file_is_named_on_every_rank(ranks, tmp_path, pattern, damage):
    ranks.run(lambda mesh: checkpoint.save(tmp_path, {"z": scattered(mesh, 1, 4, 4)}, mesh=mesh), (2,))
    [file] = tmp_path.glob(pattern)
    damage(file)

    def load(mesh):
        with pytest.raises(CheckpointError, match=f"{file} is damaged"):
            checkpoint.load(tmp_path, {"z": scattered(mesh, 1, 4, 4)}, mesh=mesh)
        assert_works(mesh)

    ranks.run(load, (2,))


def test_what_does_not_fit_is_refused_before_anything_changes(tmp_path):
    model = nn.Linear(2, 2)
    with pytest.raises(CheckpointError, match="no finished checkpoint"):
        checkpoint.load(tmp_path)
    checkpoint.save(tmp_path, {"x": torch.ones(2), "model": model, "sgd": torch.optim.SGD(model.parameters())})
    mistakes = {
        "no entry 'other'": {"other": 0},
        r"model.weight was saved with shape \(2, 2\)": {"model": nn.Linear(3, 2)},
        "weight 'bias', which the module does not": {"model": nn.Linear(2, 2, bias=False)},
        "lacks.*model.running_mean": {"model": nn.BatchNorm1d(2).apply(lambda m: setattr(m, "weight", model.weight))},
        "parameter groups of 'sgd'.*model.bias": {"model": model, "sgd": torch.optim.SGD([model.weight])},
        "lacks x.0": {"x": [model]},
    }
    for cause, state in mistakes.items():
        with pytest.raises(CheckpointError, match=cause):
            checkpoint.load(tmp_path, {"x": (x := torch.zeros(2))} | state)
        assert not x.any()
    manifest = tmp_path / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    with pytest.raises(CheckpointError, match="Upgrade"):
        checkpoint.load(tmp_path)


def test_a_save_that_fails_on_one_rank_raises_on_all_and_keeps_the_previous_one(ranks, tmp_path):
    def body(mesh):
        z = scattered(mesh, 1, 4, 4)
        checkpoint.save(tmp_path, {"z": z}, mesh=mesh)
        full = mock.patch("os.fsync", side_effect=OSError("No space left") if dist.get_rank() else None)
        with full, pytest.raises(CheckpointError, match="No space left"):
            checkpoint.save(tmp_path, {"z": z + 1}, mesh=mesh)
        with pytest.raises(CheckpointError, match="one folder that all ranks share"):
            (own := tmp_path / f"node{dist.get_rank()}").mkdir()
            checkpoint.save(own, {"z": z}, mesh=mesh)
        assert torch.equal(checkpoint.load(tmp_path, mesh=mesh)["z"], z.full_tensor())

    ranks.run(body, (2,))


KILLED_SAVES = """
import itertools, os, signal, sys, torch
from shardtensor import checkpoint

def value():
    state = checkpoint.load(sys.argv[1])
    assert state["x"].tolist() == [state["step"]] * 3
    return state["step"]

checkpoint.save(sys.argv[1], {"step": 0, "x": torch.zeros(3)})
for step in itertools.count(1):
    before = value()
    if not (child := os.fork()):
        events = itertools.count(1)
        def die(event, _):
            if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir") and next(events) == step:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(die)
        checkpoint.save(sys.argv[1], {"step": step, "x": torch.full((3,), float(step))})
        os._exit(0)
    status = os.waitpid(child, 0)[1]
    assert value() in (before, step)
    print(status)
    if not status:
        break
"""


def test_a_save_that_is_killed_at_any_file_operation_leaves_a_whole_checkpoint(tmp_path):
    done = subprocess.run([sys.executable, "-c", KILLED_SAVES, tmp_path], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    *killed, _ = map(int, done.stdout.split())
    assert len(killed) > 8 and set(killed) == {signal.SIGKILL} and len(list(tmp_path.iterdir())) == 2

"""Checkpoints of an earlier release, damaged bits, other programs' files, and stateful objects inside containers."""

import dataclasses
import json
import random
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import shardtensor as st
from shardtensor import checkpoint
from shardtensor.checkpoint import CheckpointError
from tests.samples import line
from tests.training import format_1_state

FORMAT_1 = Path(__file__).with_name("format_1")


def assert_is_trained(state):
    drawn, expected = torch.rand(3), format_1_state.trained()
    assert torch.equal(drawn, torch.rand(3))
    assert_close(state["model"].state_dict(), expected["model"].state_dict())
    assert_close(state["optimiser"].state_dict()["state"], expected["optimiser"].state_dict()["state"])
    assert state["optimiser"].param_groups[0]["lr"] == 0.25
    assert state["schedule"].last_epoch == state["schedules"][0].last_epoch == 1
    assert state["schedules"][0].optimizer is state["optimiser"]
    assert_close(st.materialize(state["pair"]), expected["pair"])
    assert (st.materialize(state["sample"]) == expected["sample"]).all()
    assert state["others"] == expected["others"]


def test_a_checkpoint_of_the_first_release_opens_whole(ranks):
    assert_is_trained(checkpoint.load(FORMAT_1, format_1_state.fresh()))
    ranks.run(lambda mesh: assert_is_trained(checkpoint.load(FORMAT_1, format_1_state.fresh(mesh), mesh=mesh)), (2,))
    everything, expected = checkpoint.load(FORMAT_1), format_1_state.trained()
    assert everything.keys() == expected.keys() and (everything["sample"] == expected["sample"]).all()
    assert_close(checkpoint.open_tensor(FORMAT_1, "sample.pair")[3:], expected["pair"][3:])


@pytest.mark.parametrize("pattern", ["*/*.distcp", "*/.metadata", "checkpoint.json"])
def test_no_flipped_bit_loads_as_another_value(tmp_path, pattern):
    state = {"weight": torch.randn(300), "step": 123456}
    checkpoint.save(tmp_path, state)
    [file] = tmp_path.glob(pattern)
    intact, refused = file.read_bytes(), 0
    for bit in random.sample(range(8 * len(intact)), 80):
        data = bytearray(intact)
        data[bit // 8] ^= 1 << bit % 8
        file.write_bytes(data)
        try:
            assert_close(checkpoint.load(tmp_path), state, rtol=0, atol=0)
        except CheckpointError:
            refused += 1
    file.write_bytes(intact)
    assert refused > 30 and checkpoint.load(tmp_path)["step"] == 123456


def test_a_tensor_that_a_flipped_bit_marks_as_a_folder_is_refused(tmp_path):
    checkpoint.save(tmp_path, {"weight": torch.randn(300)})
    [file] = tmp_path.glob("*/*.distcp")
    data = bytearray(file.read_bytes())
    data[data.rindex(b"archive/data/0") - 8] ^= 0x10
    file.write_bytes(data)
    with pytest.raises(CheckpointError, match="damaged"):
        checkpoint.open_tensor(tmp_path, "weight")[:2]


def test_damage_that_one_rank_reads_leaves_every_rank_unchanged(ranks, tmp_path):
    values = line(torch.arange(6.0), 0, 4, 2)
    ranks.run(lambda mesh: checkpoint.save(tmp_path, {"a": torch.ones(2), "x": values.on(mesh)}, mesh=mesh), (2,))
    [file] = tmp_path.glob("*/__1_0.distcp")
    file.write_bytes(file.read_bytes().replace(values.whole[4:].numpy().tobytes(), bytes(8)))

    def load(mesh):
        state = {"a": torch.zeros(2), "x": values.on(mesh).zero_()}
        with pytest.raises(CheckpointError, match=f"{file} is damaged.*data of x"):
            checkpoint.load(tmp_path, state, mesh=mesh)
        assert not state["a"].any() and not state["x"].any()

    ranks.run(load, (2,))


def test_a_save_with_torchs_checksums_turned_off_loads(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        checkpoint.save(tmp_path, {"x": torch.ones(3)})
    finally:
        torch.serialization.set_crc32_options(True)
    assert checkpoint.load(tmp_path)["x"].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"mine": 1}', "another program's"),
        ("[1]", "another program's"),
        ("step: 3", "damaged"),
        (json.dumps({"format": "shardtensor.checkpoint", "version": 2}), "Upgrade"),
    ],
)
def test_a_manifest_that_cannot_be_read_is_not_overwritten(tmp_path, text, cause):
    (manifest := tmp_path / "checkpoint.json").write_text(text)
    (theirs := tmp_path / f"save-{'0' * 32}").mkdir()
    with pytest.raises(CheckpointError, match=f"(?s){cause}.*another folder"):
        checkpoint.save(tmp_path, {"step": 1})
    assert manifest.read_text() == text and set(tmp_path.iterdir()) == {manifest, theirs}


def test_unfinished_first_saves_do_not_pile_up(tmp_path):
    (tmp_path / "notes").mkdir()
    for _ in range(3):
        with mock.patch.object(Path, "replace", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            checkpoint.save(tmp_path, {"x": torch.ones(3)})
    assert len(list(tmp_path.glob("save-*"))) == 1 and (tmp_path / "notes").exists()


@dataclasses.dataclass
class Progress:
    steps: int = 0

    def state_dict(self):
        return {"steps": torch.tensor(self.steps)}

    def load_state_dict(self, state):
        self.steps = int(state["steps"])


Player = namedtuple("Player", "model optimiser")


def players():
    models = [nn.Linear(2, 2), nn.Linear(2, 3)]
    optimisers = [torch.optim.Adam(model.parameters()) for model in models]
    schedules = tuple(torch.optim.lr_scheduler.StepLR(optimiser, 1) for optimiser in optimisers)
    extras = SimpleNamespace(schedules=schedules, progress=[Progress()], losses=[], average=torch.zeros(2))
    return {"players": dict(enumerate(map(Player, models, optimisers))), "extras": extras}


def play(state):
    extras = state["extras"]
    for (model, optimiser), schedule in zip(state["players"].values(), extras.schedules, strict=True):
        optimiser.zero_grad()
        (loss := model(torch.ones(2)).square().sum()).backward()
        optimiser.step()
        schedule.step()
        extras.losses.append(loss.item())
    extras.progress[0].steps += 1
    extras.average += 1


def test_stateful_objects_inside_containers_are_restored_in_place(tmp_path):
    play(straight := players())
    checkpoint.save(tmp_path, straight)
    resumed = checkpoint.load(tmp_path, given := players())
    assert given["extras"].progress[0].steps == 1 and resumed["players"] == given["players"]
    for state in (straight, resumed, straight, resumed):
        play(state)
    assert resumed["extras"].losses == straight["extras"].losses and given["extras"].average.tolist() == [3, 3]
    assert checkpoint.open_tensor(tmp_path, "players.1.model.weight").shape == (3, 2)
    given["extras"].progress.append(Progress())
    with pytest.raises(CheckpointError, match=r"lacks extras\.progress\.1"):
        checkpoint.load(tmp_path, given)

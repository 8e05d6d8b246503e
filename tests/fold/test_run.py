"""The sharded fold: its values, what it keeps whole, and what more samples and chains cost."""

import sys
from collections import defaultdict
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import shardtensor as st
from shardtensor._cli.fold.model import demo_model
from shardtensor._cli.fold.run import fold_plain, fold_sharded
from shardtensor._cli.fold.settings import Settings
from tests.fold.samples import HOMOLOGUES, LONG, MIXED, features_of, read
from tests.meter import meter
from tests.samples import collectives

QUICK = Settings(seeds=(1,), loops=0, steps=2)


def fold(model, features, mesh, settings=QUICK, **options):
    return list(fold_sharded(model, features if dist.get_rank() == 0 else None, mesh, settings, **options))


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        (f"{MIXED}>Y|protein|hits.a3m\n{LONG}\n", (2, 2)),
        (">a\nGG\n", (3,)),
        (">A|rna\nGAU\n>B|ccd\nMG\n", (1,)),
    ],
    ids=["every kind of token", "fewer residues than ranks", "no protein"],
)
def test_the_sharded_fold_gives_what_the_models_own_fold_does(ranks, tmp_path, text, shape):
    (tmp_path / "hits.a3m").write_text(HOMOLOGUES)
    _, features = features_of(read(tmp_path, "in.fasta", text))
    settings = replace(QUICK, loops=1, steps=3)
    expected, expected_pae = fold_plain(demo_model(), features, settings)
    [(prediction, pae)], *others = ranks.run(
        lambda mesh: fold(demo_model(), features, mesh, settings, serial_rng=True), shape
    )
    assert_close((vars(prediction), pae), (vars(expected), expected_pae), atol=2e-3, rtol=1e-4)
    assert_close(prediction.chain_pair_iptm, expected.chain_pair_iptm, atol=1e-5, rtol=0)
    assert others == [[None]] * len(others)


def test_the_trunk_runs_once_for_each_seed_and_the_samples_differ(ranks):
    _, features = features_of("MKTAY")

    def body(mesh):
        model, runs = demo_model(), []
        model.register_forward_hook(lambda *_: runs.append(1))
        return fold(model, features, mesh, replace(QUICK, seeds=(4, 9), samples=2)), len(runs)

    samples, runs = ranks.run(body, (2,))[0]
    assert runs == 2
    assert [(prediction.seed, prediction.sample) for prediction, _ in samples] == [(4, 1), (4, 2), (9, 1), (9, 2)]
    assert len({prediction.coordinates.tobytes() for prediction, _ in samples}) == 4


def test_many_chains_take_no_more_collectives_than_two(ranks):
    inputs = [features_of(":".join(["GA" * (20 // chains)] * chains))[1] for chains in (2, 20)]

    def body(mesh):
        counts = []
        for features in inputs:
            with collectives() as sent:
                fold(demo_model(), features, mesh)
            counts.append(len(sent))
        return counts

    few, many = ranks.run(body, (2,))[0]
    assert many <= 1.1 * few


def released_widths():
    """One layer of each stack, but enough of the language model's for its states to pass 64 KB a residue.

    All weights are views of one random tensor, which keeps the model quick to make.
    """
    from transformers import EsmFold2Config, EsmFold2Model

    one = {"num_hidden_layers": 1}
    language = {"hidden_size": 2560, "num_attention_heads": 40, "intermediate_size": 64, "num_hidden_layers": 7}
    config = EsmFold2Config(
        folding_trunk_num_hidden_layers=1,
        parcae_num_coda_layers=0,
        esmc_config={**language, "model_type": "esmc"},
        lm_encoder={"num_hidden_layers": 0},
        structure_head={"diffusion_module": {**one, "atom_encoder": {**one, "output_dim": 768}}},
        **dict.fromkeys(("atom_encoder", "msa_encoder", "confidence_head"), one),
    )
    with torch.device("meta"):
        model = EsmFold2Model(config)
    values = torch.randn(3 * 2560**2, generator=torch.Generator().manual_seed(0)) / 50
    for module in model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            view = values[: tensor.numel()].view(tensor.shape)
            setattr(module, name, torch.nn.Parameter(view) if isinstance(tensor, torch.nn.Parameter) else view)
    return model.eval()


class WholeTensors(TorchFunctionMode):
    """For each line of the model or the command, the bytes of the largest unsharded tensor that it makes."""

    def __init__(self):
        super().__init__()
        self.largest = defaultdict(int)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        caller = sys._getframe(1)
        while "/torch/" in caller.f_code.co_filename:
            caller = caller.f_back
        file = caller.f_code.co_filename
        if isinstance(result, torch.Tensor) and ("/transformers/" in file or "/_cli/fold/" in file):
            is_sharded = isinstance(result, st.ShardTensor) and result.spec.local_shape != tuple(result.shape)
            line = f"{file.rpartition('/')[2]}:{caller.f_lineno}"
            self.largest[line] = max(self.largest[line], 0 if is_sharded else result.numel() * result.itemsize)
        return result


def test_at_released_widths_no_whole_tensor_grows_by_64_kb_a_residue(ranks):
    lengths = (21, 37)
    inputs = [features_of(f"{(LONG * 2)[: length - 5]}:MKWAY")[1] for length in lengths]

    def body(mesh):
        model, sizes, never_gathering = released_widths(), [], partial(st.domain_parallel, strict=True)
        for features in inputs:
            with WholeTensors() as watch, mock.patch.object(st, "domain_parallel", never_gathering):
                fold(model, features, mesh)
            sizes.append(watch.largest)
        return {line: (size - sizes[0][line]) / (lengths[1] - lengths[0]) for line, size in sizes[1].items()}

    for growth in ranks.run(body, (2, 2)):
        assert any(line.startswith("modeling_esmc.py") for line in growth)
        assert {line: size for line, size in growth.items() if size > 64_000} == {}


def test_at_released_widths_five_samples_peak_no_higher_than_one(ranks):
    _, features = features_of(f"{LONG}:MKWAYGG")

    def body(mesh):
        model, peaks = released_widths(), []
        for samples in (1, 5):
            with meter() as reading:
                fold(model, features, mesh, replace(QUICK, steps=1, samples=samples))
            peaks.append(reading.peak)
        return peaks

    for one, five in ranks.run(body, (2,)):
        assert five == pytest.approx(one, rel=0.1)

"""Unmodified folding models at their released widths, with few layers and random weights, and their peak memory."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch

import shardtensor as st
from tests.meter import meter
from tests.models import test_esmfold2
from tests.models.stacks import DIMS, randomised

PAIR_DIMS = {**DIMS, "pair_states": (1, 2), "pair_attention_mask": (1, 2)}


def esmfold2_config(length):
    """Its chunks are as small beside the length as the released 64 rows are beside 1,500 tokens."""
    from transformers import EsmFold2Config

    one = {"num_hidden_layers": 1}
    diffusion = {"num_hidden_layers": 2, "atom_encoder": {**one, "output_dim": 768}}
    return EsmFold2Config(
        chunk_size=length // 24,
        num_loops=1,
        folding_trunk_num_hidden_layers=2,
        parcae_num_coda_layers=1,
        structure_head={"num_diffusion_samples": 1, "inference_num_steps": 3, "diffusion_module": diffusion},
        esmc_config={**one, "model_type": "esmc", "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2},
        **dict.fromkeys(("atom_encoder", "confidence_head", "msa_encoder", "lm_encoder"), one),
    )


def esmfold2_trunk(length):
    from transformers.models.esmfold2.modeling_esmfold2 import EsmFold2PairUpdateStack

    module = randomised(EsmFold2PairUpdateStack(esmfold2_config(length), num_layers=2))
    inputs = {"pair_states": torch.randn(1, length, length, 256), "pair_attention_mask": torch.ones(1, length, length)}
    return module, module, inputs, PAIR_DIMS


def esmfold2_fold(length):
    from transformers import EsmFold2Model

    model = randomised(EsmFold2Model(esmfold2_config(length)))
    return model, lambda **sample: model.fold(**sample).to_tuple(), test_esmfold2.features(length), test_esmfold2.DIMS


def _pairformer(module, length, *masks):
    inputs = {"s": torch.randn(1, length, 384), "z": torch.randn(1, length, length, 128)}
    inputs |= {"pair_mask": torch.ones(1, length, length)} | {name: torch.ones(1, length) for name in masks}
    return module, module, inputs, PAIR_DIMS


def boltz_trunk(length, is_training=False):
    from boltz.model.layers.pairformer import PairformerModule

    module = PairformerModule(384, 128, num_blocks=2, activation_checkpointing=True, v2=True)
    return _pairformer(randomised(module).train(is_training), length, "mask")


def boltz_pair_bias_attention(length):
    from boltz.model.layers.attentionv2 import AttentionPairBias

    module = randomised(AttentionPairBias(384, 128, 16))
    inputs = {"s": torch.randn(1, length, 384), "z": torch.randn(1, length, length, 128), "mask": torch.ones(1, length)}
    return module, lambda s, z, mask: module(s, z, mask, k_in=s), inputs, PAIR_DIMS


def openfold3_trunk(length):
    from openfold3.core.model.latent.pairformer import PairFormerStack

    widths = {"c_s": 384, "c_z": 128, "c_hidden_pair_bias": 24, "c_hidden_mul": 128, "c_hidden_pair_att": 32}
    counts = {"no_heads_pair_bias": 16, "no_heads_pair": 4, "no_blocks": 2, "transition_n": 4, "blocks_per_ckpt": None}
    others = {"transition_type": "swiglu", "pair_dropout": 0.25, "fuse_projection_weights": False, "inf": 1e9}
    return _pairformer(randomised(PairFormerStack(**widths, **counts, **others)), length, "single_mask")


def protenix_trunk(length):
    os.environ.setdefault("LAYERNORM_TYPE", "torch")  # Otherwise the import compiles a CUDA extension.
    from protenix.model.modules.pairformer import PairformerStack

    return _pairformer(randomised(PairformerStack(n_blocks=2)), length)


class Workload(NamedTuple):
    #: From a length: the module, what to call, the inputs and their token dims.
    build: Callable
    length: int
    width: int
    trains: bool = False

    def tiles(self, mesh, is_plain=False):
        """This rank's peak above its inputs and weights, in its shares of one float32 pair tensor."""
        torch.manual_seed(0)
        module, run, inputs, dims = self.build(self.length)
        if not is_plain:
            st.prepare(module, mesh)
            inputs = st.scatter_sample(inputs, 0, mesh, {name: dims[name] for name in inputs.keys() & dims.keys()})
        for name in inputs.keys() & {"s", "z", "pair_states"}:
            inputs[name].requires_grad_(self.trains)
        with meter() as reading, nullcontext() if is_plain else st.domain_parallel(mesh):
            with torch.set_grad_enabled(self.trains):
                outputs = run(**inputs)
                loss = sum(each.sin().mean() for each in (outputs if isinstance(outputs, tuple) else [outputs]))
            (loss.backward if self.trains else loss.item)()
        return reading.peak * mesh.size() / (self.length**2 * self.width * 4)


WORKLOADS = {
    "ESMFold2 trunk": Workload(esmfold2_trunk, 193, 256),
    "Whole ESMFold2 fold": Workload(esmfold2_fold, 193, 256),
    "Boltz-2 trunk": Workload(boltz_trunk, 251, 128),
    "OpenFold3 trunk": Workload(openfold3_trunk, 251, 128),
    "Protenix trunk": Workload(protenix_trunk, 251, 128),
    "Training ESMFold2's trunk": Workload(esmfold2_trunk, 193, 256, trains=True),
    "Training Boltz-2's trunk": Workload(lambda length: boltz_trunk(length, is_training=True), 251, 128, trains=True),
}

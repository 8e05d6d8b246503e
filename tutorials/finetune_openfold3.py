"""Fine-tune a shallow OpenFold3 with its own featuriser and loss on 4 ranks, and compare with one process."""

from __future__ import annotations

import argparse
import json
import os
import random
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from openfold3.core.data.framework.data_module import openfold_batch_collator
from openfold3.core.data.framework.single_datasets.inference import InferenceDataset
from openfold3.core.data.pipelines.preprocessing.template import TemplatePreprocessorSettings
from openfold3.projects.of3_all_atom.config.dataset_config_components import LossWeights
from openfold3.projects.of3_all_atom.config.dataset_configs import InferenceJobConfig
from openfold3.projects.of3_all_atom.config.inference_query_format import InferenceQuerySet
from openfold3.projects.of3_all_atom.project_entry import ModelUpdate, OF3ProjectEntry
from torch import Tensor, nn

import shardtensor as st
from shardtensor.data import ScatterLoader

RANKS = 4
PEPTIDES = ("AEAAAKEAAAKA", "KETAAAKFERQHMDS")

Batch = dict[str, Any]


def shallow_model() -> nn.Module:
    """The released widths, with one block in each stack, and random weights."""
    one = {"no_blocks": 1}
    architecture = {
        "shared": {"num_recycles": 0, "diffusion": {"no_samples": 2, "no_mini_rollout_steps": 1}},
        "input_embedder": {"atom_attn_enc": one},
        "template": {"template_pair_stack": one},
        "msa": {"msa_module": one},
        "pairformer": one,
        "diffusion_module": dict.fromkeys(("atom_attn_enc", "diffusion_transformer", "atom_attn_dec"), one),
        "heads": {"pairformer_embedding": {"pairformer": one}},
    }
    project, update = OF3ProjectEntry(), ModelUpdate(custom={"architecture": architecture})
    torch.manual_seed(0)
    return project.runner(project.get_model_config_with_update(update))


def featurise(query: Path) -> Batch:
    """The first query of a file that ``run_openfold predict`` takes."""
    templates = TemplatePreprocessorSettings(mode="predict", output_directory=query.parent)
    queries = InferenceQuerySet.from_json(query)
    job = InferenceJobConfig(query_set=queries, seeds=[1], template_preprocessor_settings=templates)
    return openfold_batch_collator([InferenceDataset(job)[0]])


def with_labels(features: Batch, positions: Tensor) -> Batch:
    """What OpenFold3's training sets add: the true positions, and which chains and atoms may swap. Here none may."""
    batch = {name: value for name, value in features.items() if isinstance(value, Tensor)}
    chain_lengths = batch["asym_id"].unique(return_counts=True)[1]
    molecules = {
        "mol_entity_id": batch["asym_id"],
        "mol_sym_id": torch.ones_like(batch["asym_id"]),
        "mol_sym_token_index": torch.cat([torch.arange(length) for length in chain_lengths])[None],
        "mol_sym_component_id": batch["residue_index"],
    }
    copied = ["token_index", "restype", "token_mask", "num_atoms_per_token", "start_atom_index", "atom_mask"]
    truth = {name: batch[name] for name in batch if name in copied or name.startswith("is_")} | molecules
    residues = zip(*batch["ref_space_uid"].unique(return_counts=True), strict=True)
    return {
        **batch,
        **molecules,
        "ground_truth": truth | {"atom_positions": positions[None], "atom_resolved_mask": batch["atom_mask"]},
        "loss_weights": {name: torch.tensor([weight]) for name, weight in LossWeights()},
        "ref_space_uid_to_perm": [{int(residue): torch.arange(atoms)[None] for residue, atoms in residues}],
    }


def helix(sequence: str) -> Batch:
    """A made-up structure, with each residue's reference conformer on the path of an alpha helix."""
    chain = {"molecule_type": "protein", "chain_ids": "A", "sequence": sequence}
    with tempfile.TemporaryDirectory() as folder:
        query = Path(folder, "query.json")
        query.write_text(json.dumps({"queries": {"helix": {"chains": [chain], "use_msas": False}}}))
        features = featurise(query)
    residue = features["atom_to_token_index"][0]
    angle = torch.deg2rad(100.0 * residue)
    path = torch.stack([2.3 * angle.cos(), 2.3 * angle.sin(), 1.5 * residue], -1)
    conformers = features["ref_pos"][0]
    centres = torch.zeros(len(sequence), 3).index_reduce(0, residue, conformers, "mean", include_self=False)
    return with_labels(features, path + conformers - centres[residue])


def loss_of(model: nn.Module, batch: Batch) -> Tensor:
    torch.manual_seed(0)  # The same noise in every step, so that so short a run shows progress.
    return model.loss(*model(dict(batch)))


def fine_tune(batches: list[Batch]) -> list[float]:
    meshes = st.init_meshes(domain_size=RANKS)
    model = st.prepare(shallow_model().to(meshes.device), meshes.domain)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    losses = []
    for batch in ScatterLoader(batches, meshes.domain, st.dims_like("token_mask", "atom_mask")):
        optimiser.zero_grad()
        with st.domain_parallel(meshes.domain, serial_rng=True):  # serial_rng is only for the comparison
            loss = loss_of(model, batch)
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 10.0)
        optimiser.step()
        losses.append(loss.item())
    return losses


def in_one_process(batches: list[Batch]) -> list[float]:
    model = shallow_model()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    losses = []
    for batch in batches:
        optimiser.zero_grad()
        (loss := loss_of(model, batch)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 10.0)
        optimiser.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    epochs = parser.parse_args().epochs
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # A GPU would draw other noise than the one process does.
    warnings.filterwarnings("ignore", "(?s).*Disabling autocast")
    random.seed(0)
    torch.manual_seed(0)
    batches = [helix(sequence) for sequence in PEPTIDES] * epochs
    losses = st.launch(partial(fine_tune, batches), RANKS)[0]
    difference = max(abs(ours - theirs) for ours, theirs in zip(losses, in_one_process(batches), strict=True))
    first, last = losses[0], losses[-len(PEPTIDES)]
    print(f"The first peptide's loss went from {first:.3f} to {last:.3f}. One process differs by {difference:.1e}.")


if __name__ == "__main__":
    main()

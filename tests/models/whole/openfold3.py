"""OpenFold3."""

import json
import random
import shutil
import tempfile
from pathlib import Path

import torch
import yaml

import shardtensor as st
from shardtensor._base.random_state import seed_all
from tests.models.stacks import PAIR, SINGLE, randomised
from tests.models.whole import complexes

DIMS = st.dims_like("token_mask", "atom_mask")

_PAIRS = {"no_blocks": 1, "c_hidden_mul": 8, "c_hidden_pair_att": 4, "no_heads_pair": 2}
_PAIRFORMER = {**_PAIRS, "c_hidden_pair_bias": 4, "no_heads_pair_bias": 2}
_ATTENTION = {"no_blocks": 1, "c_hidden": 4, "no_heads": 2}
_ARCHITECTURE = {
    "shared": {
        "c_s": SINGLE,
        "c_z": PAIR,
        "num_recycles": 1,
        "diffusion": {"no_samples": 2, "no_full_rollout_samples": 2}
        | {"no_full_rollout_steps": 2, "no_mini_rollout_steps": 2},
    },
    "input_embedder": {"c_s_input": 85, "atom_attn_enc": {**_ATTENTION, "c_atom": 12, "c_atom_pair": 6, "c_token": 20}},
    "template": {"c_t": 8, "template_pair_stack": {"no_blocks": 1, "c_hidden_tri_att": 4, "c_hidden_tri_mul": 8}},
    "msa": {"msa_module": {**_PAIRS, "c_m": 16, "c_hidden_msa_att": 8, "no_heads_msa": 2, "c_hidden_opm": 4}},
    "pairformer": _PAIRFORMER,
    "diffusion_module": {
        "atom_attn_enc": _ATTENTION,
        "diffusion_transformer": {**_ATTENTION, "c_a": 20},
        "atom_attn_dec": _ATTENTION,
    },
    "heads": {"pairformer_embedding": {"pairformer": _PAIRFORMER}},
}
#: The default kernels need a GPU.
_NO_KERNELS = {"memory": {"eval": {"use_triton_triangle_kernels": False}}}
UPDATE = {"presets": ["predict"], "custom": {"architecture": _ARCHITECTURE, "settings": _NO_KERNELS}}


def model():
    """The Lightning module, which holds the network, the loss and the confidence scores."""
    from openfold3.projects.of3_all_atom.project_entry import ModelUpdate, OF3ProjectEntry

    project = OF3ProjectEntry()
    torch.manual_seed(0)
    return randomised(project.runner(project.get_model_config_with_update(ModelUpdate(**UPDATE))))


def write_input(folder, length, template=None):
    proteins = [
        {"molecule_type": "protein", "chain_ids": name, "sequence": chain}
        | {"main_msa_file_paths": complexes.write_alignment(folder / name / "colabfold_main.a3m", chain)}
        for name, chain in zip("AB", complexes.chains(length), strict=True)
    ]
    if template:
        proteins[0]["template_cif_paths"] = [template]
    ligand = {"molecule_type": "ligand", "chain_ids": "L", "ccd_codes": complexes.LIGAND}
    (path := folder / "query.json").write_text(json.dumps({"queries": {"complex": {"chains": [*proteins, ligand]}}}))
    return path


def features(length):
    from tutorials.finetune_openfold3 import featurise

    with tempfile.TemporaryDirectory() as name:
        seed_all(0, 0)
        return featurise(write_input(Path(name), length))


@torch.no_grad()
def predict(model, batch):
    torch.manual_seed(1)
    batch, outputs = model(dict(batch))
    return outputs | {"confidence_scores": model._compute_confidence_scores(batch, outputs)}


def labelled(length):
    from tutorials.finetune_openfold3 import with_labels

    batch = features(length)
    batch = with_labels(batch, torch.from_numpy(complexes.positions(batch["atom_mask"].shape[1])))
    return batch | {"loss_weights": {name: weight.clamp(min=0.1) for name, weight in batch["loss_weights"].items()}}


def loss(model, batch):
    model.train()
    torch.manual_seed(1)
    random.seed(1)
    return model.loss(*model(dict(batch)))


def command(folder, length, template=None, **changes):
    torch.save(model().model.state_dict(), checkpoint := folder / "weights.pt")
    templates = {"fetch_missing_structures": False, "structure_directory": str(folder)}
    template = template and shutil.copy(template, folder)
    settings = {
        "cache_path": str(folder),
        "template_preprocessor_settings": templates | {"output_directory": str(folder / "templates")},
        "model_update": UPDATE,
        "pl_trainer_args": {"accelerator": "cpu"},
        "data_module_args": {"num_workers": 1, "multiprocessing_context": "fork"},  # Only its workers are seeded.
    }
    (runner := folder / "runner.yml").write_text(yaml.safe_dump(settings | changes))
    query = write_input(folder, length, template)
    files = {"--query-json": query, "--inference-ckpt-path": checkpoint, "--runner-yaml": runner}
    options = f"--use-msa-server false --use-templates {bool(template)} --output-dir"
    return ["run_openfold", "predict", *(str(word) for pair in files.items() for word in pair), *options.split()]

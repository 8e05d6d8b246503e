"""Protenix. It reads the place of its data on import, so one folder serves a whole test run."""

import atexit
import copy
import functools
import json
import os
import pickle
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import biotite.structure.info
import numpy as np
import torch
from biotite.structure.io import pdbx

import shardtensor as st
from shardtensor._base.random_state import seed_all
from tests.models.stacks import PAIR, randomised
from tests.models.whole import complexes

DIMS = st.dims_like("token_index", "atom_to_token_idx")
NAME = "protenix_small_random_v0"

_ONE = {"n_blocks": 1}
_SMALL = {
    "c_z": PAIR,
    "c_s": 32,
    "c_atom": 16,
    "c_atompair": 6,
    "diffusion_batch_size": 2,
    "sample_diffusion": {"N_step": 2, "N_sample": 2, "N_step_mini_rollout": 2},
    "loss": {"weight": {"alpha_pae": 1.0, "alpha_bond": 1.0, "alpha_confidence": 0.1}},
    "model": {
        "N_cycle": 2,
        "template_embedder": {**_ONE, "c": 8},
        "msa_module": {**_ONE, "c_m": 16},
        "pairformer": {**_ONE, "n_heads": 2},
        "diffusion_module": {"c_token": 48, "atom_encoder": _ONE, "transformer": _ONE, "atom_decoder": _ONE},
        "confidence_head": _ONE,
    },
}


def write_components(root):
    """The files that the command would download."""
    (common := root / "common").mkdir(parents=True)
    dictionary, components, mols = biotite.structure.info.get_ccd(), pdbx.CIFFile(), {}
    for code in complexes.CODES:
        components[code] = block = pdbx.CIFBlock()
        for name in dictionary:
            columns = biotite.structure.info.get_from_ccd(name, code)
            block[name] = pdbx.CIFCategory({key: column.as_array(str) for key, column in columns.items()})
        mols[code] = mol = copy.deepcopy(complexes.molecule(code))
        mol.atom_map = {atom.GetProp("name"): atom.GetIdx() for atom in mol.GetAtoms()}
        mol.ref_conf_id, mol.ref_mask = mol.GetConformer().GetId(), np.ones(mol.GetNumAtoms(), bool)
    components.write(common / "components.cif")
    (common / "components.cif.rdkit_mol.pkl").write_bytes(pickle.dumps(mols))
    for name in ("obsolete_release_date.csv", "clusters-by-entity-40.txt"):
        (common / name).touch()


@functools.cache
def install():
    """Import the command with a small model in its list, and return the folder of its data."""
    root, owner = Path(tempfile.mkdtemp(prefix="protenix-")), os.getpid()
    atexit.register(lambda: os.getpid() == owner and shutil.rmtree(root))
    write_components(root)
    os.environ.setdefault("LAYERNORM_TYPE", "torch")  # Otherwise the import compiles a CUDA extension.
    # It imports fair-esm, which these models do not use, and whose name another test's package has taken.
    other_esm, sys.modules["esm"] = sys.modules.get("esm"), mock.Mock()
    with mock.patch.dict(os.environ, PROTENIX_ROOT_DIR=str(root)):
        from runner import batch_inference
    sys.modules.update(esm=other_esm) if other_esm else sys.modules.pop("esm")
    assert batch_inference.data_configs["ccd_components_file"].startswith(str(root)), "It would download its data."
    batch_inference.configs_base.update(_merged(batch_inference.configs_base, _SMALL))
    batch_inference.model_configs[NAME] = {}
    return root


def _merged(base, changes):
    return base | {key: _merged(base[key], new) if isinstance(new, dict) else new for key, new in changes.items()}


def configs():
    install()
    from runner import batch_inference as command

    kernels = {"triangle_attention": "torch", "triangle_multiplicative": "torch"}
    everything = {**command.configs_base, "data": command.data_configs, **command.inference_configs, **kernels}
    return command.parse_configs(copy.deepcopy(everything), fill_required_with_null=True)


def model():
    settings = configs()
    from protenix.model.protenix import Protenix

    torch.manual_seed(0)
    return randomised(Protenix(settings))


def write_input(folder, length):
    proteins = [
        {"sequence": chain, "count": 1, "unpairedMsaPath": complexes.write_alignment(folder / f"{name}.a3m", chain)}
        for name, chain in zip("AB", complexes.chains(length), strict=True)
    ]
    parts = [
        *({"proteinChain": each} for each in proteins),
        {"ligand": {"ligand": f"CCD_{complexes.LIGAND}", "count": 1}},
    ]
    (path := folder / "complex.json").write_text(json.dumps([{"name": "complex", "sequences": parts}]))
    return path


def _featurise(length):
    settings = configs()
    from protenix.data.inference.infer_dataloader import InferenceDataset

    with tempfile.TemporaryDirectory() as name:
        settings.input_json_path = str(write_input(Path(name), length))
        seed_all(0, 0)
        data, atoms, error = InferenceDataset(settings)[0]
    assert not error, error
    return data["input_feature_dict"], atoms


def features(length):
    return _featurise(length)[0]


@torch.no_grad()
def predict(model, batch):
    seed_all(1, 0)
    return model(dict(batch), None, None)[0]


def labelled(length):
    batch, atoms = _featurise(length)
    from protenix.data.core.featurizer import Featurizer

    atoms.coord = complexes.positions(len(atoms))
    atoms.set_annotation("is_resolved", np.ones(len(atoms), bool))
    full, _ = Featurizer.get_gt_full_complex_features(atoms)
    places = torch.cat([torch.arange(size) for size in batch["ref_space_uid"].unique(return_counts=True)[1]])
    batch |= {"atom_perm_list": places[:, None].tolist(), "resolution": torch.tensor([2.0])}
    labels = {name: full[name].clone() for name in ("coordinate", "coordinate_mask")}
    return {"input_feature_dict": batch, "label_dict": labels, "label_full_dict": full}


def loss(model, batch):
    from protenix.model.loss import ProtenixLoss
    from protenix.utils.permutation.permutation import SymmetricPermutation

    model.train()
    seed_all(1, 0)
    batch = {name: dict(part) for name, part in batch.items()}
    permutation = SymmetricPermutation(model.configs)
    predicted, labels, _ = model(**batch, mode="train", current_step=1, symmetric_permutation=permutation)
    return ProtenixLoss(model.configs)(batch["input_feature_dict"], predicted, labels, mode="train")[0]


def command(folder, length):
    (checkpoints := install() / "checkpoint").mkdir(exist_ok=True)
    torch.save({"model": model().state_dict()}, checkpoints / f"{NAME}.pt")
    options = f"-n {NAME} --cycle 1 --step 2 --sample 2 --trimul_kernel torch --triatt_kernel torch --out_dir"
    return ["protenix", "pred", "--input", str(write_input(folder, length)), *options.split()]

"""Boltz-2, with templates and affinity."""

import inspect
import pickle
import tempfile
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import torch
import yaml
from rdkit import Chem

import shardtensor as st
from tests.models.stacks import PAIR, randomised
from tests.models.whole import complexes

DIMS = st.dims_like("token_pad_mask", "atom_pad_mask")
#: The command gives every checkpoint 16 heads.
SINGLE = 32
HEADS = {"pairwise_head_width": 4, "pairwise_num_heads": 2}
PAIRFORMER = {"num_blocks": 1, "num_heads": 2, "v2": True, **HEADS}
MSA = {"msa_s": 12, "msa_blocks": 1, "msa_dropout": 0.15, "z_dropout": 0.25, **HEADS}


def model(**changes):
    from boltz.model.models.boltz2 import Boltz2
    from lightning_fabric.utilities import AttributeDict

    atoms = {"atom_encoder_depth": 1, "atom_encoder_heads": 2}
    decoder = {"atom_decoder_depth": 1, "atom_decoder_heads": 2, "conditioning_transition_layers": 1}
    training = dict.fromkeys(("max_lr", "weight_decay", "diffusion_multiplicity", "recycling_steps"), 0)
    arguments = {
        "atom_s": 12,
        "atom_z": 6,
        "token_s": SINGLE,
        "token_z": PAIR,
        "num_bins": 64,
        "atom_feature_dim": 388,
        "embedder_args": {**atoms, "add_method_conditioning": True, "add_mol_type_feat": True},
        "msa_args": MSA,
        "pairformer_args": PAIRFORMER,
        "use_templates": True,
        "use_templates_v2": True,
        "template_args": {"template_dim": 8, "template_blocks": 1, **HEADS},
        "score_model_args": {**atoms, **decoder, "dim_fourier": 8}
        | {"token_transformer_depth": 1, "token_transformer_heads": 2},
        "diffusion_process_args": {"alignment_reverse_diff": True, "coordinate_augmentation": True},
        "confidence_model_args": {
            "pairformer_args": dict(PAIRFORMER),
            "confidence_args": {"use_separate_heads": True},
            **dict.fromkeys(("add_s_to_z_prod", "add_s_input_to_s", "add_z_input_to_z"), True),
        },
        "alpha_pae": 1.0,
        "steering_args": dict.fromkeys(("fk_steering", "physical_guidance_update", "contact_guidance_update"), False),
        "bond_type_feature": True,
        "validate_structure": False,
        "training_args": AttributeDict(training),
        "validation_args": {},
        "diffusion_loss_args": {},
    }
    torch.manual_seed(0)
    return randomised(Boltz2(**arguments | changes))


def write_molecules(folder):
    Chem.SetDefaultPickleProperties(Chem.PropertyPickleOptions.AllProps)
    folder.mkdir(parents=True)
    for code in complexes.CODES:
        (folder / f"{code}.pkl").write_bytes(pickle.dumps(complexes.molecule(code)))


def write_input(folder, length, **sections):
    proteins = [
        {"protein": {"id": name, "sequence": chain, "msa": complexes.write_alignment(folder / f"{name}.a3m", chain)}}
        for name, chain in zip("AB", complexes.chains(length), strict=True)
    ]
    document = {"sequences": [*proteins, {"ligand": {"id": "L", "ccd": complexes.LIGAND}}], **sections}
    (path := folder / "complex.yaml").write_text(yaml.safe_dump(document))
    return path


def features(length):
    from boltz.data.module.inferencev2 import PredictionDataset, collate
    from boltz.data.types import Manifest
    from boltz.main import process_inputs

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_molecules(mols := folder / "mols")
        process_inputs([write_input(folder, length)], folder, None, mols, "", "greedy", boltz2=True)
        parts = (folder / "processed" / part for part in ("structures", "msa", "constraints", "templates", "mols"))
        structures, alignments, *others = parts
        manifest = Manifest.load(folder / "processed" / "manifest.json")
        torch.manual_seed(0)
        return collate([PredictionDataset(manifest, structures, alignments, mols, *others)[0]])


@torch.no_grad()
def predict(model, batch):
    torch.manual_seed(1)
    options = {"recycling_steps": 1, "num_sampling_steps": 2, "diffusion_samples": 2, "max_parallel_samples": 2}
    return model(batch, **options, run_confidence_sequentially=True)


def labelled(length):
    batch = features(length)
    coords = torch.from_numpy(complexes.positions(batch["coords"].shape[2])) * batch["atom_pad_mask"][0, :, None]
    centres = batch["token_to_rep_atom"][0].float() @ coords
    bins = torch.bucketize(torch.cdist(centres, centres), torch.linspace(2, 22, 63))
    target = torch.nn.functional.one_hot(bins, 64).float()[None, :, :, None]
    return batch | {"coords": coords[None, None], "disto_target": target}


def loss(model, batch):
    """Boltz trains its structure and its confidence in separate runs. This adds up the losses of both."""
    from boltz.model.loss.confidencev2 import confidence_loss
    from boltz.model.loss.distogramv2 import distogram_loss

    torch.manual_seed(1)
    batch, truth = dict(batch), batch["coords"][0]
    out = model.train()(batch, recycling_steps=1, num_sampling_steps=2, multiplicity_diffusion_train=2)
    structure = distogram_loss(out, batch)[0] + model.structure_module.compute_loss(batch, out, multiplicity=2)["loss"]
    batch |= {name: batch[name].squeeze(1) for name in ("frames_idx", "frame_resolved_mask")}
    resolved = batch["atom_resolved_mask"]
    return structure + confidence_loss(out, batch, truth, resolved, token_level_confidence=True, alpha_pae=1.0)["loss"]


def command(folder, length, **sections):
    """The checkpoints are as deep as the command's own ``PairformerArgsV2`` and ``MSAModuleArgs`` say.

    Like the released ones, they hold more than tensors: loading them takes ``TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1``.
    """
    from boltz import main

    cache = folder / "cache"
    write_molecules(cache / "mols")
    (cache / "mols.tar").touch()
    trunk = {"pairformer_args": asdict(main.PairformerArgsV2()), "msa_args": asdict(main.MSAModuleArgs())}
    head = {
        "pairformer_args": {"num_blocks": 1, **HEADS},
        "transformer_args": {"token_s": SINGLE, "num_blocks": 1, "num_heads": 2, "activation_checkpointing": False},
    }
    affinity = {"affinity_prediction": True, "affinity_ensemble": True}
    affinity |= {"affinity_model_args1": head, "affinity_model_args2": head}
    for name, changes in (("conf", {}), ("aff", affinity)):
        _save(model(**trunk, **changes), cache / f"boltz2_{name}.ckpt")
    options = "--accelerator cpu --seed 1 --num_workers 0 --recycling_steps 0 --sampling_steps 3 --out_dir"
    return ["boltz", "predict", str(write_input(folder, length, **sections)), "--cache", str(cache), *options.split()]


def write_boltz1(cache):
    """Boltz-1's checkpoint and components. As in the released one, FairScale wraps the diffusion layers."""
    from boltz import main
    from boltz.model.models.boltz1 import Boltz1

    taken = inspect.signature(Boltz1.__init__).parameters
    arguments = {name: value for name, value in model().hparams.items() if name in taken}
    arguments["embedder_args"] = {"atom_encoder_depth": 1, "atom_encoder_heads": 2}
    arguments["score_model_args"] |= {"activation_checkpointing": True}
    arguments |= {
        "atom_feature_dim": 389,
        "pairformer_args": asdict(main.PairformerArgs()),
        "msa_args": asdict(main.MSAModuleArgs(use_paired_feature=False)),
        "diffusion_process_args": asdict(main.BoltzDiffusionParams()),
        "confidence_model_args": {"confidence_args": {}},
        "confidence_imitate_trunk": True,
    }
    _save(randomised(Boltz1(**arguments)), cache / "boltz1_conf.ckpt")
    (cache / "ccd.pkl").write_bytes(pickle.dumps({code: complexes.molecule(code) for code in complexes.CODES}))


def _save(module, path):
    saved = {"state_dict": module.state_dict(), "hyper_parameters": dict(module.hparams)}
    torch.save(saved | {"pytorch-lightning_version": metadata.version("pytorch-lightning")}, path)

"""Fold a zinc finger protein with its DNA and zinc on 4 ranks and in plain PyTorch, and compare results and memory.

The model is ESMFold2's architecture with small random weights, so nothing is downloaded and the structure
means nothing. What the demo shows is that sharding changes the memory and not the answer.
"""

from __future__ import annotations

import os
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import shardtensor as st
from shardtensor._cli.fold.command import make_mesh
from shardtensor._cli.fold.features.assembly import assemble
from shardtensor._cli.fold.features.tensors import featurise
from shardtensor._cli.fold.inputs.formats import EXAMPLE, jobs_in
from shardtensor._cli.fold.inputs.text import Folder
from shardtensor._cli.fold.model import DEMO_NOTICE, check_weights, load_model, without_chunks
from shardtensor._cli.fold.outputs.destination import Destination
from shardtensor._cli.fold.outputs.files import Results
from shardtensor._cli.fold.outputs.summary import Provenance
from shardtensor._cli.fold.run import Sample, fold_plain, fold_sharded
from shardtensor._cli.fold.settings import Settings
from shardtensor._tools.meter import high_water

RANKS = 4
SEED = 0
SETTINGS = Settings(seeds=(SEED,))
FOLDER = Path("build/demo")
TOLERANCE = 0.01  # in angstroms, and in points of pLDDT


def unsharded(features: dict[str, torch.Tensor]) -> tuple[Sample, int]:
    device = st.init_meshes(1).device
    model = load_model(None, torch.float32, device)
    with high_water(device.type) as reading:
        sample = fold_plain(model, features, SETTINGS)
    return sample, reading.peak


def sharded(features: dict[str, torch.Tensor]) -> tuple[Sample | None, int]:
    mesh, device = make_mesh(RANKS)
    model = st.prepare(without_chunks(load_model(None, torch.float32, device)), mesh)
    fold = partial(fold_sharded, model, features if dist.get_rank() == 0 else None, mesh, SETTINGS)

    # As users run it: each rank draws only its own tile of each random tensor.
    with high_water(device.type) as reading:
        list(fold())

    # To match plain PyTorch, each rank must replay its random numbers, which means drawing whole tensors.
    [sample] = fold(serial_rng=True)
    return sample, reading.peak


def main() -> None:
    if torch.accelerator.device_count() < RANKS:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # too few GPUs for one each, so use the CPU
    print(DEMO_NOTICE)
    start = time.monotonic()
    described = jobs_in(EXAMPLE, Folder(EXAMPLE.parent))[0]()
    assembly = assemble(described, SEED)
    alignments = [molecule.alignment for molecule in described.chains.values()]
    features = featurise(assembly, alignments, SETTINGS.alignment_rows, SEED)
    print(f"Zif268 with its DNA and three zinc ions (PDB 1AAY), {assembly.tokens} tokens")
    check_weights(None)  # imports transformers once, for all the forked ranks
    print("Folding in plain PyTorch ...", flush=True)
    [(expected, whole)] = st.launch(partial(unsharded, features), 1)  # in a process of its own, like the ranks
    print(f"Folding on {RANKS} ranks, once to measure memory and once to compare values ...", flush=True)
    results = st.launch(partial(sharded, features), RANKS)
    actual = results[0][0]
    assert actual is not None

    differences = {
        "coordinates (Å)": abs(actual[0].coordinates - expected[0].coordinates).max(),
        "pLDDT (0-100)": abs(actual[0].plddt - expected[0].plddt).max(),
        "PAE (Å)": abs(actual[1] - expected[1]).max(),
        "chain pair ipTM": abs(actual[0].chain_pair_iptm - expected[0].chain_pair_iptm).max(),
    }
    print(f"\nLargest difference, {RANKS} ranks (serial_rng=True) against plain PyTorch:")
    for name, difference in differences.items():
        print(f"  {name:<16} {difference:.1e}")

    print("\nPeak growth in memory during the fold (serial_rng=False):")
    print(f"  {'plain PyTorch':<16} {whole / 2**20:5,.0f} MiB")
    for rank, (_, peak) in enumerate(results):
        print(f"  {f'rank {rank} of {RANKS}':<16} {peak / 2**20:5,.0f} MiB  {peak / whole:.0%}")

    print()
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, ranks, sample in (("sharded", RANKS, actual), ("unsharded", 1, expected)):
        destination = Destination(FOLDER / f"{name}.cif")
        files = Results(destination, assembly, Provenance(EXAMPLE.name, "Zif268", SETTINGS, ranks, digest=""))
        files.add(*sample)
        files.write()
        print(f"Wrote {destination.structure()}; {destination.summary} lists all files")
    print(f"Took {time.monotonic() - start:.0f} s")
    if not all(difference <= TOLERANCE for difference in differences.values()):
        raise SystemExit(f"The sharded fold differs from plain PyTorch by more than {TOLERANCE}")


if __name__ == "__main__":
    main()

"""Fold barnase with barstar on 4 ranks and in plain PyTorch, and compare the results and the memory.

The model is ESMFold2's architecture with small random weights, so nothing is downloaded and the structure
means nothing. What the demo shows is that sharding changes the memory and not the answer.
"""

from __future__ import annotations

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

import shardtensor as st
from shardtensor._cli.fold.fasta import EXAMPLE, read_fasta
from shardtensor._cli.fold.memory import MemoryMeter, Peak, mebibytes
from shardtensor._cli.fold.model import DEMO_NOTICE, check_weights, load_model
from shardtensor._cli.fold.outputs import picture_path, write_outputs
from shardtensor._cli.fold.prediction import Prediction
from shardtensor._cli.fold.run import fold_plain, fold_sharded

RANKS = 4
SEED = 0
FOLDER = Path("build/demo")
TOLERANCE = 0.01  # in angstroms, and in points of pLDDT
CHAINS = read_fasta(EXAMPLE)


def unsharded() -> tuple[Prediction, Peak]:
    device = st.init_meshes(1).device
    model = load_model(None, torch.float32, device)
    meter = MemoryMeter(device)
    return fold_plain(model, CHAINS, SEED), meter.read()


def sharded() -> tuple[Prediction | None, Peak]:
    meshes = st.init_meshes(dist.get_world_size())
    model = st.prepare(load_model(None, torch.float32, meshes.device), meshes.domain)

    # As users run it: each rank draws only its own tile of each random tensor.
    meter = MemoryMeter(meshes.device)
    fold_sharded(model, CHAINS, meshes.domain, SEED)
    peak = meter.read()

    # To match plain PyTorch, each rank must replay its random numbers, which means drawing whole tensors.
    return fold_sharded(model, CHAINS, meshes.domain, SEED, serial_rng=True), peak


def main() -> None:
    if torch.accelerator.device_count() < RANKS:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # too few GPUs for one each, so use the CPU
    print(DEMO_NOTICE)
    print(f"Barnase and barstar (PDB 1BRS), {sum(len(chain.sequence) for chain in CHAINS)} residues")
    start = time.monotonic()
    check_weights(None)  # imports transformers once, for all the forked ranks
    print("Folding in plain PyTorch ...", flush=True)
    [(expected, whole)] = st.launch(unsharded, 1)  # in a process of its own, to be measured like the ranks
    print(f"Folding on {RANKS} ranks, once to measure memory and once to compare values ...", flush=True)
    results = st.launch(sharded, RANKS)
    actual = results[0][0]
    assert actual is not None

    differences = {
        "coordinates (Å)": (actual.coordinates - expected.coordinates).abs().max(),
        "pLDDT (0-100)": (actual.atom_plddt - expected.atom_plddt).abs().max(),
        "PAE (Å)": (actual.pae - expected.pae).abs().max(),
    }
    print(f"\nLargest difference, {RANKS} ranks (serial_rng=True) against plain PyTorch:")
    for name, difference in differences.items():
        print(f"  {name:<16} {difference:.1e}")

    print(f"\nPeak growth in {whole.meaning} during the fold (serial_rng=False):")
    print(f"  {'plain PyTorch':<16} {mebibytes(whole.growth):>9}")
    for rank, (_, peak) in enumerate(results):
        print(f"  {f'rank {rank} of {RANKS}':<16} {mebibytes(peak.growth):>9}  {peak.growth / whole.growth:.0%}")

    print()
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, prediction in (("sharded", actual), ("unsharded", expected)):
        out = FOLDER / f"{name}.cif"
        write_outputs(out, CHAINS, prediction, weights=None, seed=SEED)
        print(f"Wrote {out} and {picture_path(out)}")
    print(f"Took {time.monotonic() - start:.0f} s")
    if not all(difference <= TOLERANCE for difference in differences.values()):
        raise SystemExit(f"The sharded fold differs from plain PyTorch by more than {TOLERANCE}")


if __name__ == "__main__":
    main()

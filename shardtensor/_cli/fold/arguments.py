"""Fold a protein or a complex with ESMFold2, its pair representation split over the ranks.

Runs alone, or under torchrun or srun.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from shardtensor._cli.arguments import UsageError, whole_number
from shardtensor._cli.fold.command import Request, fold
from shardtensor._cli.fold.fasta import EXAMPLE, MAX_RESIDUES
from shardtensor._cli.fold.model import DEFAULT_WEIGHTS, DTYPES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "input",
        nargs="?",
        type=Path,
        metavar="INPUT.fasta",
        help=f"protein sequences, {MAX_RESIDUES:,} residues at most; each record is a chain, and ':' also parts chains",
    )
    parser.add_argument(
        "--ranks",
        type=whole_number(1),
        metavar="N",
        help="processes to split the fold over (default: all that torchrun or srun started, else one per GPU, else 1)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="X.cif",
        help="the structure; the PAE picture goes to X.pae.png (default: INPUT.cif in the current folder)",
    )
    model = parser.add_mutually_exclusive_group()
    model.add_argument(
        "--weights",
        default=DEFAULT_WEIGHTS,
        metavar="NAME_OR_FOLDER",
        help="a Hugging Face model name, or a folder written by save_pretrained (default: %(default)s)",
    )
    model.add_argument(
        "--demo",
        action="store_true",
        help="use a small random model, whose coordinates mean nothing; with no input, fold the bundled complex",
    )
    parser.add_argument(
        "--dtype",
        choices=DTYPES,
        default="fp32",
        help="of the weights and of the trunk's pair representation (default: %(default)s)",
    )
    parser.add_argument(
        "--offload-lm",
        action="store_true",
        help="keep each layer of the language model on the CPU except while it runs",
    )
    parser.add_argument(
        "--shard-lm",
        action="store_true",
        help="split the language model's weights over the ranks, and gather one layer at a time",
    )
    parser.add_argument(
        "--seed",
        type=whole_number(0, 2**63 - 1),
        default=0,
        metavar="S",
        help="gives the same structure, up to rounding, on any number of ranks (default: %(default)s)",
    )
    parser.add_argument(
        "--samples",
        type=whole_number(1),
        metavar="K",
        help="structures to draw, of which the best is written; fewer take less memory (default: the model's)",
    )


def run(args: argparse.Namespace) -> int:
    if args.input is None and not args.demo:
        raise UsageError("name a FASTA file, or pass --demo to fold the bundled example")
    fasta = args.input or EXAMPLE
    request = Request(
        fasta=fasta,
        out=args.out or Path(f"{fasta.stem}.cif"),
        ranks=args.ranks,
        weights=None if args.demo else args.weights,
        dtype=DTYPES[args.dtype],
        seed=args.seed,
        samples=args.samples,
        offload_lm=args.offload_lm,
        shard_lm=args.shard_lm,
    )
    return fold(request)

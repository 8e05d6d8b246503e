"""Fold complexes of proteins, nucleic acids and ligands with ESMFold2, its memory split over the ranks.

Runs alone, or under torchrun or srun.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from shardtensor._cli import forecast
from shardtensor._cli.arguments import UsageError, whole_number
from shardtensor._cli.fold.command import Request, dry_run, fold
from shardtensor._cli.fold.inputs.description import MAX_CHAINS, MAX_TOKENS
from shardtensor._cli.fold.inputs.formats import EXAMPLE
from shardtensor._cli.fold.model import DEFAULT_WEIGHTS, DTYPES
from shardtensor._cli.fold.placement import Placement
from shardtensor._cli.fold.settings import ALIGNMENT_ROWS, DEMO_LOOPS, DEMO_STEPS, LOOPS, STEPS, Settings
from shardtensor._job.startup import _accelerator


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        nargs="*",
        type=Path,
        metavar="INPUT",
        help="AlphaFold 3 JSON, Boltz YAML, A3M or FASTA, or a folder of such files; "
        f"each file is one complex of at most {MAX_TOKENS:,} tokens and {MAX_CHAINS:,} chains",
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="X.cif|FOLDER",
        help="the best structure, with the other results beside it; or a folder for the results of all inputs "
        "(default: the current folder)",
    )
    parser.add_argument(
        "--skip-done",
        action="store_true",
        help="leave out each job whose results are there already, from the same input and settings",
    )
    parser.add_argument(
        "--ranks",
        type=whole_number(1),
        metavar="N",
        help="processes to split the fold over (default: all that torchrun or srun started, else one per GPU, else 1)",
    )
    _add_model_arguments(parser.add_argument_group("the model"))
    _add_sampling_arguments(parser.add_argument_group("sampling"))
    forecast.add_arguments(parser)


def _add_model_arguments(group: argparse._ArgumentGroup) -> None:
    model = group.add_mutually_exclusive_group()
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
    group.add_argument(
        "--dtype",
        choices=DTYPES,
        help="of the weights and the pair representation (default: bf16 on a GPU and in a dry run, else fp32)",
    )
    group.add_argument(
        "--offload-lm",
        action="store_true",
        help="keep each layer of the language model on the CPU except while it runs",
    )
    group.add_argument(
        "--shard-lm",
        action="store_true",
        help="split the language model's weights over the ranks, and gather one layer at a time",
    )


def _add_sampling_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--seed",
        type=whole_number(0, 2**63 - 1),
        metavar="S",
        help="gives the same structure, up to rounding, on any number of ranks (default: the input's seeds, else 0)",
    )
    group.add_argument(
        "--samples",
        type=whole_number(1, 10_000),
        default=1,
        metavar="K",
        help="structures to draw from one run of the trunk; all are written, ranked (default: %(default)s)",
    )
    group.add_argument(
        "--loops",
        type=whole_number(0, 10_000),
        metavar="N",
        help=f"times that the trunk refines its first pass (default: {LOOPS}, or {DEMO_LOOPS} with --demo)",
    )
    group.add_argument(
        "--steps",
        type=whole_number(1, 100_000),
        metavar="N",
        help=f"diffusion steps for each sample (default: {STEPS}, or {DEMO_STEPS} with --demo)",
    )
    group.add_argument(
        "--alignment-rows",
        type=whole_number(1),
        default=ALIGNMENT_ROWS,
        metavar="N",
        help="the most rows of the alignments that the model gets, drawn at random (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    if not args.inputs and not args.demo:
        raise UsageError("name an input file or folder, or pass --demo to fold the bundled example")
    if args.memory and not args.dry_run:
        raise UsageError("--memory is only for --dry-run")
    loops, steps = (DEMO_LOOPS, DEMO_STEPS) if args.demo else (LOOPS, STEPS)
    settings = Settings(
        weights=None if args.demo else args.weights,
        dtype=args.dtype or ("bf16" if _accelerator() or args.dry_run else "fp32"),
        seeds=() if args.seed is None else (args.seed,),
        samples=args.samples,
        loops=loops if args.loops is None else args.loops,
        steps=args.steps or steps,
        alignment_rows=args.alignment_rows,
    )
    inputs = tuple(args.inputs) or (EXAMPLE,)
    request = Request(inputs, args.out, settings, args.ranks, args.skip_done, Placement(args.offload_lm, args.shard_lm))
    return dry_run(request, args.memory) if args.dry_run else fold(request)

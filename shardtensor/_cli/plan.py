"""Predict a model's peak memory and traffic on each GPU, or the longest input that fits, without a GPU."""

from __future__ import annotations

import argparse
import runpy
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardtensor._base.errors import format_bytes
from shardtensor._cli.arguments import UsageError, gigabytes, whole_number
from shardtensor._tools.plan import NothingFits, longest_input, plan
from shardtensor._tools.recipes import UnknownValue

_REQUIRED, _OPTIONAL = ("model", "sample", "dims"), ("step", "assume")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        type=Path,
        metavar="MODEL.py",
        help="defines model(), sample(length) and dims, and if need be step(model, sample) and assume",
    )
    parser.add_argument("--ranks", type=_ranks, required=True, metavar="N", help="GPUs per sample, such as 8 or 2x4")
    parser.add_argument("--length", type=whole_number(1), metavar="L", help="the length to plan for")
    parser.add_argument(
        "--memory",
        type=gigabytes,
        metavar="GB",
        help="of each GPU; with --length, exit with 1 if it is too little, and without, find the longest that fits",
    )
    parser.add_argument("--backward", action="store_true", help="plan a forward and a backward pass")


def run(arguments: argparse.Namespace) -> int:
    file, length, memory = arguments.file, arguments.length, arguments.memory
    if length is None and memory is None:
        raise UsageError("give --length, --memory or both")
    if not file.is_file():
        raise UsageError(f"there is no file {file}")
    sys.path.insert(0, str(file.resolve().parent))  # as for a script
    defined = runpy.run_path(str(file))
    if missing := [name for name in _REQUIRED if name not in defined]:
        raise UsageError(f"{file} must define model(), sample(length) and dims, but lacks {' and '.join(missing)}")
    with torch.device("meta"):
        model = defined["model"] if isinstance(defined["model"], nn.Module) else defined["model"]()
    job = model, defined["sample"], defined["dims"]
    options: dict[str, Any] = {name: defined.get(name) for name in _OPTIONAL}
    options |= {"ranks": arguments.ranks, "backward": arguments.backward}
    try:
        found = plan(*job, length=length, **options) if length else longest_input(*job, memory=memory, **options)
    except (UnknownValue, NothingFits) as error:
        print(f"shardtensor: error: {error}", file=sys.stderr)
        return 1
    print(found)
    if memory is None:
        return 0
    size, fits = f"{memory / 1e9:g} GB ({format_bytes(memory)})", found.peak <= memory
    if length:
        print(f"It {'fits' if fits else 'does not fit'} in {size}.")
    else:
        print(f"The longest input that fits in {size} is about {found.length:,}.")
    return 0 if fits else 1


def _ranks(text: str) -> int | tuple[int, ...]:
    sides = tuple(map(whole_number(1), text.split("x", 1)))
    return sides if len(sides) == 2 else sides[0]

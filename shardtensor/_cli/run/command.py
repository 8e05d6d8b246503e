"""Run Boltz's, OpenFold3's or Protenix's own command, with its model's memory split over the ranks.

Runs alone, or under torchrun or srun.
"""

from __future__ import annotations

import argparse
import logging
import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial

import torch
import torch.distributed as dist

from shardtensor._cli import forecast
from shardtensor._cli.arguments import UsageError, whole_number
from shardtensor._cli.run import wrapped
from shardtensor._cli.run.dry_run import dry_run
from shardtensor._cli.run.foresight import with_foresight
from shardtensor._cli.run.integrations import SUPPORTED, find_integration
from shardtensor._cli.run.messages import tell
from shardtensor._cli.run.team import Team
from shardtensor._job.launcher import _check_ranks, launch
from shardtensor._job.startup import _accelerator, _find_job, init_meshes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ranks",
        type=whole_number(1),
        metavar="N",
        help="processes that share each input (default: all that torchrun or srun started, else one per GPU, else 1)",
    )
    parser.add_argument(
        "--serial-rng",
        action="store_true",
        help="draw the random numbers that the command draws alone, for comparing; it takes more memory",
    )
    forecast.add_arguments(parser)
    parser.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="COMMAND ...", help=f"{SUPPORTED}, with its own arguments"
    )


def run(arguments: argparse.Namespace) -> int:
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    job = _find_job()
    wrapped.check_installation(find_integration(words), warn=job.rank == 0)
    if arguments.dry_run:
        return 0 if job.rank else dry_run(find_integration(words), words, arguments.ranks or job.size, arguments.memory)
    work = partial(_take_part, words, arguments.serial_rng)
    if job.has_launcher:
        if arguments.ranks not in (None, job.size):
            raise UsageError(f"--ranks is {arguments.ranks}, but torchrun or srun started {job.size}. Leave it out.")
        return work()
    ranks = arguments.ranks or (torch.accelerator.device_count() if _accelerator() else 1)
    try:
        _check_ranks(ranks)
    except ValueError as error:
        raise UsageError(str(error)) from None
    try:
        return launch(partial(_as_new_process, work), ranks)[0]
    except ChildProcessError as error:
        tell(error, "error")
        return 1


def _as_new_process(work: partial[int]) -> int:
    """Undo what the command would inherit from the launcher, and would hand on to its workers and its searches."""
    multiprocessing.set_start_method(None, force=True)
    if dist.get_rank() == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    return work()


def _take_part(words: Sequence[str], serial_rng: bool) -> int:
    """One rank's life. It returns the command's exit status."""
    integration = find_integration(words)
    team = Team(init_meshes(_find_job().size, stream_alone=True), serial_rng)
    if team.is_leader:
        status = wrapped.run_command(
            integration, words, partial(with_foresight, team.lead, integration.package, dist.get_world_size())
        )
        if status == 0 and not team.calls and {"-h", "--help"}.isdisjoint(words):
            tell("No input reached the model, so nothing ran on the other ranks.", "warning")
        sys.stdout.flush()
        return team.dismiss(status)
    # The first rank prints all that the model has to say.
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), wrapped.environment(integration):
        return team.follow()

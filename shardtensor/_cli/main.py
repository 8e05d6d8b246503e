"""The ``shardtensor`` command."""

from __future__ import annotations

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence

import torch.distributed as dist

from shardtensor._base.errors import RankError
from shardtensor._cli.arguments import UsageError

__all__ = ["main"]

#: Each module has ``add_arguments(parser)`` and ``run(arguments)``, and its docstring describes the command.
COMMANDS = {
    "fold": ("shardtensor._cli.fold.arguments", "fold a protein or a complex with ESMFold2"),
    "run": ("shardtensor._cli.run.command", "run Boltz's, OpenFold3's or Protenix's own command on several GPUs"),
    "plan": ("shardtensor._cli.plan", "predict a model's memory and traffic, or the longest input that fits"),
    "bench": (
        "shardtensor._cli.bench.command",
        "measure time, memory and traffic beside other libraries",
    ),
    "report": ("shardtensor._cli.report.command", "check and measure everything on this machine's GPUs, in 8 minutes"),
    "doctor": ("shardtensor._cli.doctor.command", "check the versions, devices, collectives and kernels"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    parser = argparse.ArgumentParser(prog="shardtensor", description="Run one large sample over several ranks.")
    commands = parser.add_subparsers(required=True, dest="command")
    argv = sys.argv[1:] if argv is None else argv
    for name, (path, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary)
        if name in argv[:1]:  # No command pays for another's imports.
            module = importlib.import_module(path)
            command.description = module.__doc__
            module.add_arguments(command)
    arguments = parser.parse_args(argv)
    try:
        return module.run(arguments)
    except UsageError as error:
        commands.choices[arguments.command].error(str(error))
    except RankError as error:
        if not dist.is_initialized():  # Inside a job, the watchdog has printed it.
            print(f"shardtensor: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nshardtensor: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT

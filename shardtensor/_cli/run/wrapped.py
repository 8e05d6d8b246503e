"""Running another package's command in this process, as if it were alone, with an integration's hooks in place."""

from __future__ import annotations

import functools
import os
import pkgutil
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import metadata
from typing import Any
from unittest import mock

import torch.distributed as dist

from shardtensor._cli.arguments import UsageError
from shardtensor._cli.run.integrations.interface import Call, Hook, Integration, Runner
from shardtensor._cli.run.messages import notice, refuse, tell

#: Lightning and Protenix take these for a job of their own, in which each rank has other inputs.
_JOB_VARIABLES = re.compile(
    r"(LOCAL_|GROUP_|NODE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|(TORCHELASTIC|PMIX?|OMPI)_.*"
    r"|SLURM_(NTASKS.*|PROCID|LOCALID|NODEID)"
)


def check_installation(integration: Integration, warn: bool) -> None:
    """All that can be found out without importing the package."""
    package, tested = integration.package, integration.tested_version
    try:
        installed = metadata.version(package)
    except metadata.PackageNotFoundError:
        raise UsageError(f"{package} is not installed beside shardtensor. Run: pip install {package}") from None
    if not _scripts(integration):
        raise UsageError(
            f"{package} {installed} has no command named {integration.script}. Run: pip install {package}=={tested}"
        )
    if warn and installed != tested:
        advice = "Compare a small input with and without `shardtensor run --serial-rng`."
        tell(f"shardtensor was tested with {package} {tested}, and {installed} is installed. {advice}", "warning")


def _scripts(integration: Integration) -> list[metadata.EntryPoint]:
    offered = metadata.distribution(integration.package).entry_points
    return list(offered.select(group="console_scripts", name=integration.script))


@contextmanager
def environment(integration: Integration) -> Iterator[None]:
    """The variables under which the package is imported and run."""
    with mock.patch.dict(os.environ, integration.variables):
        for name in list(filter(_JOB_VARIABLES.fullmatch, os.environ)):
            del os.environ[name]
        yield


def run_command(integration: Integration, words: Sequence[str], runner: Runner) -> int:
    """Run the command line, and return its exit status. Each call of its model goes to ``runner``."""
    for name, value in integration.variables.items():
        if os.environ.get(name) != value:
            notice(f"Setting {name}={value}, since {integration.package}'s own kernel cannot read sharded tensors.")
    try:
        with environment(integration), mock.patch.object(sys, "argv", list(words)):
            main = _scripts(integration)[0].load()
            with _hooked(integration, runner):
                sys.exit(main())
    except SystemExit as end:
        if isinstance(end.code, int | None):
            return end.code or 0
        print(end.code, file=sys.stderr)
    except Exception:
        traceback.print_exc()
    return 1


@contextmanager
def _hooked(integration: Integration, runner: Runner) -> Iterator[None]:
    """Put the hooks in place and hide the process group, except while ``runner`` works."""
    patches = ExitStack()

    def install() -> None:
        patches.enter_context(mock.patch.object(dist, "is_initialized", lambda: False))
        for target, hook in integration.hooks.items():
            owner, name = _find(target, integration)
            patches.enter_context(mock.patch.object(owner, name, _bound(hook, run_unhooked, getattr(owner, name))))

    def run_unhooked(call: Call) -> Any:
        patches.close()
        try:
            return runner(call)
        finally:
            install()

    with patches:
        install()
        yield


def _bound(hook: Hook, runner: Runner, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return hook(runner, original, *args, **kwargs)

    return replacement


def _find(target: str, integration: Integration) -> tuple[object, str]:
    path, _, name = target.rpartition(".")
    try:
        owner = pkgutil.resolve_name(path)
        getattr(owner, name)
    except (ImportError, AttributeError) as error:
        package = integration.package
        refuse(
            f"{package} {metadata.version(package)} cannot be sharded, as {target} is missing ({error}). "
            f"Run: pip install {package}=={integration.tested_version}"
        )
    return owner, name

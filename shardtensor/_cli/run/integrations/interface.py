"""What an integration states: where a package's batch enters its model, and which results it writes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from shardtensor._domain.outline import Dims


@dataclass(frozen=True)
class Call:
    """A loaded model and one featurised input, as the command has them on the first rank."""

    model: nn.Module
    #: Whole, and on the host.
    batch: Any
    dims: Dims
    #: ``step(model, batch)`` runs on every rank, and returns only what the command goes on to use. It is pickled.
    step: Callable[[Any, Any], Any]


#: Carries out a call, and returns its results as plain tensors on the host.
Runner = Callable[[Call], Any]
#: ``hook(runner, original, *args, **kwargs)`` runs in place of a function of the package.
Hook = Callable[..., Any]


@dataclass(frozen=True)
class Integration:
    package: str
    tested_version: str
    script: str
    subcommand: str
    #: By the full name of the function or method that each replaces.
    hooks: Mapping[str, Hook]
    #: Environment variables that switch off kernels when the package is imported.
    variables: Mapping[str, str] = field(default_factory=dict)


def blanked(entries: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """The entries with None for these names, which nothing reads, so that they need not travel."""
    return {name: None if name in names else value for name, value in entries.items()}


def without(entries: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in entries.items() if name not in names}

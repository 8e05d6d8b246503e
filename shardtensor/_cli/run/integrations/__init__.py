"""One small file for each package. None imports its package, so a wrong command line is refused at once."""

from __future__ import annotations

import os
from collections.abc import Sequence

from shardtensor._cli.arguments import UsageError
from shardtensor._cli.run.integrations import boltz, openfold3, protenix
from shardtensor._cli.run.integrations.interface import Integration

INTEGRATIONS = {(each.script, each.subcommand): each for each in (boltz.BOLTZ, openfold3.OPENFOLD3, protenix.PROTENIX)}
SUPPORTED = " or ".join(f"`{script} {subcommand}`" for script, subcommand in INTEGRATIONS)


def find_integration(words: Sequence[str]) -> Integration:
    if not words:
        raise UsageError(f"name a command to run: {SUPPORTED}")
    key = os.path.basename(words[0]), words[1] if len(words) > 1 else ""
    if key not in INTEGRATIONS:
        raise UsageError(f"cannot shard `{' '.join(words[:2])}`. The command must be {SUPPORTED}.")
    return INTEGRATIONS[key]

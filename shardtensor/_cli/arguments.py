"""What the commands' arguments have in common."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable


class UsageError(Exception):
    """A mistake in the arguments. It is shown under the command's usage, with exit status 2."""


def whole_number(low: int, high: int | None = None) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < low or (high is not None and int(text) > high):
            bounds = f"{low} or more" if high is None else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"expected a whole number, {bounds}, not {text!r}")
        return int(text)

    return parse


def gigabytes(text: str) -> float:
    try:
        if 0 < (size := float(text.upper().removesuffix("GB"))) < math.inf:
            return size * 1e9
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a positive number of gigabytes, not {text!r}")

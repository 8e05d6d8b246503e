"""Draw the predicted aligned error."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from shardtensor._cli.fold.features.assembly import Chain
from shardtensor._cli.fold.interfaces import MAX_PAE

_MAX_SIDE = 1000  # more than the picture has pixels for


def pae_png(chains: Sequence[Chain], pae: np.ndarray, warning: str | None = None) -> bytes:
    """The PAE matrix with its chains marked, and ``warning`` in red above it."""
    from matplotlib.figure import Figure  # not pyplot, which looks for a display

    ends = list(accumulate(chain.tokens for chain in chains))
    length, stride = ends[-1], math.ceil(len(pae) / _MAX_SIDE)
    shown = pae[::stride, ::stride]
    figure = Figure(figsize=(7.4, 6.6), dpi=160, layout="constrained")
    axes = figure.subplots()
    edge = len(shown) * stride + 0.5
    image = axes.imshow(shown, cmap="Greens_r", vmin=0, vmax=MAX_PAE, extent=(0.5, edge, edge, 0.5))
    axes.set(xlim=(0.5, length + 0.5), ylim=(length + 0.5, 0.5), xlabel="Scored token", ylabel="Aligned token")
    axes.locator_params(integer=True, min_n_ticks=1)
    axes.set_title("Predicted aligned error" + (f" (one token in {stride})" if stride > 1 else ""))
    figure.colorbar(image, ax=axes, label="Expected position error (Å)", shrink=0.85)

    if len(chains) > 1:
        # Marks for chains that are only a few pixels wide would bury the matrix.
        wide = [(c, end) for c, end in zip(chains, ends, strict=True) if c.tokens >= length / 100]
        for border in {end - offset for c, end in wide for offset in (0, c.tokens)} - {0, length}:
            axes.axhline(border + 0.5, color="black", linewidth=0.6)
            axes.axvline(border + 0.5, color="black", linewidth=0.6)
        named = [(c, end) for c, end in wide if c.tokens >= length / 30]
        top = axes.secondary_xaxis("top")
        top.set_xticks([end + 0.5 - c.tokens / 2 for c, end in named], [c.id for c, _ in named], parse_math=False)
        top.tick_params(length=0)
    if warning:
        figure.suptitle(warning, color="firebrick", fontsize=10)

    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()

"""Draw the predicted aligned error."""

from __future__ import annotations

import io
from collections.abc import Sequence
from itertools import accumulate

from shardtensor._cli.fold.fasta import Chain
from shardtensor._cli.fold.prediction import Prediction

_MAX_PAE = 32.0  # the upper edge of the model's last bin, in angstroms


def pae_png(chains: Sequence[Chain], prediction: Prediction, warning: str | None = None) -> bytes:
    """The PAE matrix with its chains marked, and ``warning`` in red above it."""
    from matplotlib.figure import Figure  # not pyplot, which looks for a display

    ends = list(accumulate(len(chain.sequence) for chain in chains))
    length, stride = ends[-1], prediction.pae_stride
    figure = Figure(figsize=(7.4, 6.6), dpi=160, layout="constrained")
    axes = figure.subplots()
    edge = len(prediction.pae) * stride + 0.5
    image = axes.imshow(prediction.pae.numpy(), cmap="Greens_r", vmin=0, vmax=_MAX_PAE, extent=(0.5, edge, edge, 0.5))
    axes.set(xlim=(0.5, length + 0.5), ylim=(length + 0.5, 0.5), xlabel="Scored residue", ylabel="Aligned residue")
    axes.locator_params(integer=True, min_n_ticks=1)
    axes.set_title("Predicted aligned error" + (f" (one residue in {stride})" if stride > 1 else ""))
    figure.colorbar(image, ax=axes, label="Expected position error (Å)", shrink=0.85)

    if len(chains) > 1:
        # Marks for chains that are only a few pixels wide would bury the matrix.
        wide = [(c, end) for c, end in zip(chains, ends, strict=True) if len(c.sequence) >= length / 100]
        for border in {end - offset for c, end in wide for offset in (0, len(c.sequence))} - {0, length}:
            axes.axhline(border + 0.5, color="black", linewidth=0.6)
            axes.axvline(border + 0.5, color="black", linewidth=0.6)
        named = [(c, end) for c, end in wide if len(c.sequence) >= length / 30]
        top = axes.secondary_xaxis("top")
        top.set_xticks([end + 0.5 - len(c.sequence) / 2 for c, end in named], [c.name for c, _ in named])
        top.tick_params(length=0)
    if warning:
        figure.suptitle(warning, color="firebrick", fontsize=10)

    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()

"""Put a job's samples on disk, ranked, whole or not at all."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from shardtensor._cli.fold.errors import FoldError
from shardtensor._cli.fold.features.assembly import Assembly
from shardtensor._cli.fold.outputs.destination import Destination
from shardtensor._cli.fold.outputs.geometry import Flaws, find_flaws
from shardtensor._cli.fold.outputs.mmcif import to_mmcif
from shardtensor._cli.fold.outputs.picture import pae_png
from shardtensor._cli.fold.outputs.summary import Provenance, to_summary
from shardtensor._cli.fold.prediction import Prediction


class Results:
    """Takes the samples as they come. Each PAE matrix goes to disk at once, so that memory does not grow."""

    def __init__(self, destination: Destination, assembly: Assembly, provenance: Provenance) -> None:
        self._destination, self._assembly, self._provenance = destination, assembly, provenance
        self._predictions: list[Prediction] = []

    def add(self, prediction: Prediction, pae: np.ndarray) -> None:
        with self._writing():
            numbers = (prediction.coordinates, prediction.plddt, prediction.ranking_score)
            if not all(np.isfinite(values).all() for values in numbers):
                raise FoldError(
                    "the model returned numbers that are not finite, so nothing was written. "
                    "Check the weights, or try --dtype fp32."
                )
            self._destination.drafts.mkdir(exist_ok=True)
            np.save(self._unranked_pae(prediction), pae)
        self._predictions.append(prediction)

    def write(self) -> tuple[Prediction, Flaws]:
        """Write all files, and return the best sample and its flaws."""
        destination, assembly, provenance = self._destination, self._assembly, self._provenance
        ranked = sorted(self._predictions, key=lambda prediction: -prediction.ranking_score)
        flaws = [find_flaws(assembly, prediction.coordinates) for prediction in ranked]
        with self._writing():
            for rank, prediction in enumerate(ranked, 1):
                self._unranked_pae(prediction).replace(self._draft(destination.pae(rank)))
                text = to_mmcif(assembly, prediction, rank, provenance)
                self._draft(destination.structure(rank)).write_bytes(text.encode())
            pae = np.load(self._draft(destination.pae()), mmap_mode="r")
            self._draft(destination.picture).write_bytes(pae_png(assembly.chains, pae, provenance.notice))
            summary = to_summary(assembly, ranked, flaws, provenance, destination)
            self._draft(destination.summary).write_bytes(summary.encode())
            destination.publish(len(ranked))
        return ranked[0], flaws[0]

    def _draft(self, path: Path) -> Path:
        return self._destination.drafts / path.name

    def _unranked_pae(self, prediction: Prediction) -> Path:
        return self._destination.drafts / f"{prediction.seed}-{prediction.sample}.npy"

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, FoldError) as error:
            self._destination.remove_drafts()
            if isinstance(error, OSError):
                raise FoldError(f"cannot write {self._destination.structure()}: {error.strerror or error}.") from None
            raise

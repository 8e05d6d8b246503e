"""The names of one job's files, and how they are put in place together."""

from __future__ import annotations

import json
import secrets
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardtensor._cli.fold.errors import FoldError

SUMMARY_SUFFIX = ".summary.json"


def prepare_output(out: Path | None, inputs: int) -> tuple[Path, bool]:
    """What ``--out`` means: a path, and whether it is a folder. A new folder is made."""
    if out is None:
        return Path(), True
    try:
        if out.suffix.lower() in (".cif", ".mmcif"):
            if inputs > 1:
                raise FoldError(f"There are {inputs} inputs, so --out must name a folder, not {out}.")
            return out, False
        if out.suffix and inputs == 1 and not out.is_dir():
            raise FoldError(f"--out {out} must name a .cif file or a folder: the structure is written as mmCIF.")
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FoldError(f"Cannot make the folder {out}: {error.strerror}.") from None
    return out, True


@dataclass(frozen=True)
class Destination:
    """Files are written to a hidden folder beside the best structure, and moved out when all are whole."""

    best: Path
    _draft_name: str = field(default_factory=lambda: f".shardtensor-{secrets.token_hex(6)}")

    def structure(self, rank: int = 1) -> Path:
        return self.best if rank == 1 else self.best.with_suffix(f".rank{rank}{self.best.suffix}")

    def pae(self, rank: int = 1) -> Path:
        return self.structure(rank).with_suffix(".pae.npy")

    @property
    def picture(self) -> Path:
        return self.best.with_suffix(".pae.png")

    @property
    def summary(self) -> Path:
        return self.best.with_suffix(SUMMARY_SUFFIX)

    @property
    def drafts(self) -> Path:
        return self.best.with_name(self._draft_name)

    def files(self, samples: int) -> list[Path]:
        """The best structure comes late, for whoever waits for it; and the summary last, as the mark of a whole set."""
        ranked = [path for rank in range(samples, 0, -1) for path in (self.pae(rank), self.structure(rank))]
        return [self.picture, *ranked, self.summary]

    def check(self, samples: int) -> None:
        """Fail before the fold on whatever would stop its results from being written."""
        try:
            for path in self.files(samples):
                if path.is_dir():
                    raise FoldError(f"Cannot write {path}: it is a folder.")
            if not self.best.parent.exists():
                raise FoldError(f"Cannot write {self.best}: the folder {self.best.parent} does not exist.")
            tempfile.TemporaryFile(dir=self.best.parent).close()
        except OSError as error:
            raise FoldError(f"Cannot write {self.best}: {error.strerror}.") from None

    def holds(self, digest: str) -> bool:
        """Whether all results of a job with this digest are here."""
        written, samples = self._written()
        return written == digest and all(path.is_file() for path in self.files(samples))

    def publish(self, samples: int) -> None:
        """Replace an earlier run's files with the drafts. Its further ranks go, or they would pass for ours."""
        earlier_digest, earlier_samples = self._written()
        self.summary.unlink(missing_ok=True)
        for path in self.files(samples):
            (self.drafts / path.name).replace(path)
        for path in set(self.files(earlier_samples) if earlier_digest else ()) - set(self.files(samples)):
            path.unlink(missing_ok=True)
        self.remove_drafts()

    def remove_drafts(self) -> None:
        shutil.rmtree(self.drafts, ignore_errors=True)

    def _written(self) -> tuple[Any, int]:
        """The digest and the number of samples in the summary that is here, if any."""
        try:
            summary = json.loads(self.summary.read_bytes())
            return summary["digest"], len(summary["samples"])
        except (OSError, ValueError, KeyError, TypeError):
            return None, 0

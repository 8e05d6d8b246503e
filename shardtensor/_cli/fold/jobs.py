"""From the paths on the command line to checked jobs, each with its features and its place for results."""

from __future__ import annotations

import hashlib
import itertools
import pickle
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import Tensor

from shardtensor._cli.fold.errors import FoldError, complain, located, printable, report
from shardtensor._cli.fold.features.assembly import Assembly, assemble
from shardtensor._cli.fold.features.tensors import featurise
from shardtensor._cli.fold.inputs.description import Complex
from shardtensor._cli.fold.inputs.formats import FORMATS, format_of, jobs_in
from shardtensor._cli.fold.inputs.text import Folder, uncompressed
from shardtensor._cli.fold.outputs.destination import SUMMARY_SUFFIX, Destination
from shardtensor._cli.fold.settings import Settings


@dataclass(frozen=True)
class Job:
    """It is small, for every rank gets all jobs. Their features wait on rank 0's disk."""

    source: str  # the input, as messages name it
    name: str  # as the input gives it
    settings: Settings
    warnings: tuple[str, ...]
    tokens: int
    #: Of the features and the settings: a rerun with the same digest would give the same result.
    digest: str
    stored: Path
    destination: Destination
    #: What to say if it runs out of memory, if that was foreseen.
    advice: str | None = None

    def load(self) -> tuple[Assembly, dict[str, Tensor]]:
        assembly, features = pickle.loads(self.stored.read_bytes())
        return assembly, features


def list_files(paths: Sequence[Path]) -> list[Path]:
    """The files, with each folder replaced by the inputs in it. Alignments come last, as other inputs may name them."""
    files = []
    for path in paths:
        try:
            inside = sorted(filter(_is_input, path.iterdir())) if path.is_dir() else [path]
        except OSError as error:
            raise FoldError(f"Cannot read {path}: {error.strerror}.") from None
        if not inside:
            raise FoldError(f"The folder {path} holds no file that ends in {', '.join(FORMATS)}.")
        files += inside
    return sorted(dict.fromkeys(files), key=lambda file: format_of(file) == "a3m")


def _is_input(path: Path) -> bool:
    is_ours_or_hidden = path.name.endswith(SUMMARY_SUFFIX) or path.name.startswith(".")
    return format_of(path) is not None and not is_ours_or_hidden and path.is_file()


@dataclass
class Planner:
    """Reads one file after another. It reports a bad one and goes on."""

    settings: Settings
    #: The structure of the only job, or the folder for all.
    out: Path
    out_is_folder: bool
    scratch: Path
    jobs: list[Job] = field(default_factory=list)
    failures: int = 0
    _named_files: set[Path] = field(default_factory=set)
    _outputs: set[str] = field(default_factory=set)

    def read(self, path: Path) -> None:
        if path.resolve() in self._named_files:
            report(f"Leaving out {path}, which is the alignment of another input")
            return
        folder = Folder(path.parent)
        try:
            with located(path):
                readers = jobs_in(path, folder)
                if len(readers) > 1 and not self.out_is_folder:
                    raise FoldError(f"the file holds {len(readers)} jobs, so --out must name a folder.")
        except FoldError as error:
            self._fail(error)
            return
        for number, reader in enumerate(readers, 1):
            try:
                self.jobs.append(self._plan(path, number if len(readers) > 1 else None, reader))
            except FoldError as error:
                self._fail(error)
        self._named_files |= folder.named

    def _fail(self, error: FoldError) -> None:
        complain(error)
        self.failures += 1

    def _plan(self, path: Path, number: int | None, reader: Callable[[], Complex]) -> Job:
        source = printable(f"{path}, job {number}" if number else str(path))
        with located(source):
            described = reader()
            if not described.chains:
                raise FoldError("'sequences' is empty.")
            settings = replace(self.settings, seeds=self.settings.seeds or described.seeds or (0,))
            assembly = assemble(described, settings.seeds[0])
        alignments = [molecule.alignment for molecule in described.chains.values()]
        features = featurise(assembly, alignments, settings.alignment_rows, settings.seeds[0])
        stem = uncompressed(path).stem
        if number:
            stem += "_" + (re.sub(r"[^\w-]+", "_", described.name, flags=re.A).strip("_")[:80] or str(number))
        destination = self._destination(stem, len(settings.seeds) * settings.samples)
        stored = self.scratch / str(len(self.jobs))
        try:
            stored.write_bytes(pickle.dumps((assembly, features)))
        except OSError as error:
            raise FoldError(f"Cannot write to {self.scratch}: {error.strerror}. Set TMPDIR to a larger disk.") from None
        for warning in described.warnings:
            complain(f"{source}: {warning}", "warning")
        digest = _digest(assembly, features, settings)
        warnings = tuple(described.warnings)
        return Job(source, described.name, settings, warnings, assembly.tokens, digest, stored, destination)

    def _destination(self, stem: str, samples: int) -> Destination:
        """No two jobs share a file, even on a disk that ignores case."""
        for structure in self._candidates(stem):
            destination = Destination(structure)
            names = {path.name.casefold() for path in destination.files(samples)}
            if self._outputs.isdisjoint(names):
                break
        destination.check(samples)
        self._outputs |= names
        return destination

    def _candidates(self, stem: str) -> Iterator[Path]:
        yield self.out / f"{stem}.cif" if self.out_is_folder else self.out
        yield from (self.out / f"{stem}-{number}.cif" for number in itertools.count(2))


def _digest(assembly: Assembly, features: dict[str, Tensor], settings: Settings) -> str:
    digest = hashlib.sha256(repr((settings, [chain.id for chain in assembly.chains])).encode())
    for value in features.values():
        digest.update(value.numpy().tobytes())
    return digest.hexdigest()

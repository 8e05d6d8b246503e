"""Tell an input file's format, and find the jobs in it."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from shardtensor._cli.fold.errors import FoldError
from shardtensor._cli.fold.inputs import alphafold, boltz
from shardtensor._cli.fold.inputs.alignments import complex_header, read_a3m
from shardtensor._cli.fold.inputs.description import Complex
from shardtensor._cli.fold.inputs.documents import as_list, load_json, load_yaml
from shardtensor._cli.fold.inputs.fasta import read_fasta
from shardtensor._cli.fold.inputs.text import MAX_BYTES, MIB, Folder, read_text, uncompressed

EXAMPLE = Path(__file__).parents[1] / "zif268.yaml"

FORMATS = {
    **dict.fromkeys((".fasta", ".fa", ".faa", ".fas", ".fna", ".fsa"), "fasta"),
    **dict.fromkeys((".yaml", ".yml"), "yaml"),
    ".json": "json",
    ".a3m": "a3m",
}
MAX_JOBS = 10_000
_LIMITS = {"fasta": 16 * MIB, "yaml": MIB, "json": MAX_BYTES, "a3m": MAX_BYTES}


def format_of(path: Path) -> str | None:
    return FORMATS.get(uncompressed(path).suffix.lower())


def jobs_in(path: Path, folder: Folder) -> list[Callable[[], Complex]]:
    """A reader for each job in the file, so that a bad one does not stop the others."""
    named = format_of(path)
    text = read_text(path, _LIMITS[named or "fasta"])
    if not text.strip():
        raise FoldError("the file is empty.")
    kind = named if named not in (None, "fasta") else _format_by_content(text)
    if kind == "json":
        jobs = as_list(load_json(text))
        if not 1 <= len(jobs) <= MAX_JOBS:
            raise FoldError(f"the file holds {len(jobs):,} jobs, and must hold from 1 to {MAX_JOBS:,}.")
        return [partial(alphafold.read_job, job, folder) for job in jobs]
    if kind == "yaml":
        return [partial(boltz.read_job, load_yaml(text), folder)]
    return [partial(read_a3m, text) if kind == "a3m" else partial(read_fasta, text, folder)]


def _format_by_content(text: str) -> str:
    """For a pipe, or a file that an editor saved as ``job.json.txt``."""
    if re.match(r"\s*[\[{]", text):
        return "json"
    if complex_header(text):
        return "a3m"
    return "yaml" if len(text) <= _LIMITS["yaml"] and re.search(r"^sequences:", text, re.M) else "fasta"

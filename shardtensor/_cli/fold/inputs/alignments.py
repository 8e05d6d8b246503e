"""Read alignments: A3M, Boltz's CSV, and ColabFold's A3M of a whole complex."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardtensor._cli.fold.errors import FoldError, located, quoted
from shardtensor._cli.fold.inputs.description import Alignment, Complex, Molecule, require_size
from shardtensor._cli.fold.inputs.molecules import polymer
from shardtensor._cli.fold.inputs.text import Folder, read_text, records, uncompressed

#: Later rows are not read. It is four times as many as a fold draws its rows from.
MAX_ROWS = 65_536
GAP = ord("-")

#: ColabFold's first line: the length of each protein, and then the copies of each.
COMPLEX_HEADER = re.compile(r"^[ \t]*# ?(\d{1,9}(?:, ?\d{1,9})*)[^\S\r\n]+(\d{1,9}(?:, ?\d{1,9})*)[^\S\r\n]*$", re.M)

_KEY = re.compile(r"\bkey=(\d+)")
_SPECIES = (re.compile(r"^(?:sp|tr)\|[^|]+\|[A-Za-z0-9]+_([A-Za-z0-9]+)"), re.compile(r"\b(?:OX|TaxID)=(\d+)"))
# HH-suite keeps secondary structure in rows of these names.
_ANNOTATIONS = ("ss_pred", "ss_conf", "ss_dssp", "sa_dssp")
_CSV_HEADING = re.compile(r"""\b(?:key|sequence)"? *([,;\t])[^\r\n]{0,200}\b(?:key|sequence)\b""", re.I)
_NOT_A_RESIDUE = re.compile(r"[^A-Za-z.-]")


class Row(NamedTuple):
    header: str
    text: str
    line_number: int


def read_a3m(text: str) -> Complex:
    """An alignment as an input of its own: its query, or the chains that ColabFold's header lists."""
    rows, found = list(a3m_rows(text)), Complex()
    alignment = _parse(rows, [_key(row.header) for row in rows])
    if header := complex_header(text):
        lengths, copies = ([int(number) for number in part.split(",")] for part in header.groups())
        if len(lengths) != len(copies) or min(*lengths, *copies) < 1 or sum(lengths) != alignment.letters.shape[1]:
            raise FoldError(
                f"the header {quoted(header[0])} does not fit rows of {alignment.letters.shape[1]} residues. "
                "It must give each protein's length, and then the copies of each, as in '#22,6 1,2'."
            )
        require_size(sum(lengths), sum(copies))
        for part, count in zip(_split(alignment, lengths), copies, strict=True):
            found.add_copies(_query_of(part, ""), count)
    elif re.fullmatch(r"101(\s+1\d\d)+", rows[0].header):
        raise FoldError("this is ColabFold's alignment of a complex, without its first line, such as '#22,6 1,2'.")
    else:
        found.add_copies(_query_of(alignment, rows[0].header), 1)
    return found


def complex_header(text: str) -> re.Match[str] | None:
    return COMPLEX_HEADER.search(text.partition(">")[0][:65_536].replace("\r", "\n"))


def a3m_rows(text: str) -> Iterator[Row]:
    for record in itertools.islice(records(text), MAX_ROWS):
        if record.header is None:
            raise FoldError(
                f"there is text before the first '>' header, on line {record.line_number}. An alignment must be A3M."
            )
        if not record.header.startswith(_ANNOTATIONS):
            yield Row(record.header, "".join("".join(record.lines).split()), record.line_number)


def unpaired(text: str, molecule: Molecule) -> Alignment:
    """The alignment in A3M text. Only rows with ``key=N`` in their header are paired."""
    rows = list(a3m_rows(text))
    return _of(molecule, _parse(rows, [_key(row.header) for row in rows]))


def paired(text: str, molecule: Molecule) -> Alignment:
    """The alignment in A3M text, with its rows paired by key, else by species, else by their order."""
    rows = list(a3m_rows(text))
    keys = [_key(row.header) or _species(row.header) for row in rows]
    if not any(keys[1:]):
        keys = [f"row {number}" for number in range(len(rows))]
    return _of(molecule, _parse(rows, keys))


def with_alignment_file(molecule: Molecule, name: str, folder: Folder) -> Molecule:
    """The molecule with the alignment that Boltz's ``msa`` names: an A3M file, a CSV file, or ``empty``."""
    if name.lower() in ("", "empty"):
        return molecule
    path = folder.find(name)
    with located(path):
        text = read_text(path)
        is_table = uncompressed(path).suffix.lower() == ".csv"
        return replace(molecule, alignment=_of(molecule, _parse_csv(text)) if is_table else unpaired(text, molecule))


def joined(parts: Sequence[Alignment]) -> Alignment | None:
    """One alignment with the rows of all, and the query once."""
    if not parts:
        return None
    kept = [parts[0], *(_select(part, range(1, len(part.keys))) for part in parts[1:])]
    return Alignment(
        np.concatenate([part.letters for part in kept]),
        np.concatenate([part.deletions for part in kept]),
        [key for part in kept for key in part.keys],
    )


def _key(header: str) -> str | None:
    return match[1] if (match := _KEY.search(header)) else None


def _species(header: str) -> str | None:
    return next((f"species {match[1]}" for pattern in _SPECIES if (match := pattern.search(header))), None)


def _parse_csv(text: str) -> Alignment:
    if not (heading := _CSV_HEADING.search(text[:65_536])):
        raise FoldError("a CSV alignment must have the columns 'key' and 'sequence'.")
    table = csv.reader(io.StringIO(text, newline=""), delimiter=heading[1])
    try:
        lines = ((table.line_num, [cell.strip() for cell in cells]) for cells in table if "".join(cells).strip())
        candidates = ([cell.lower() for cell in cells] for _, cells in lines)
        columns = next((names for names in candidates if {"key", "sequence"} <= set(names)), [])
        rows, keys = [], []
        for number, cells in itertools.islice(lines, MAX_ROWS):
            named = dict(zip(columns, cells, strict=False))
            key = named.get("key", "").removesuffix(".0")  # pandas writes a column with blanks as floats
            rows.append(Row(key, "".join(named.get("sequence", "").split()), number))
            keys.append(None if key in ("", "-1", "nan") else key)
    except csv.Error as error:
        raise FoldError(f"line {table.line_num} is not CSV: {error}.") from None
    return _parse(rows, keys)


def _parse(rows: Sequence[Row], keys: Sequence[str | None]) -> Alignment:
    if not rows:
        raise FoldError("the alignment holds no sequence.")
    letters: list[np.ndarray] = []
    deletions = []
    for row in rows:
        text = row.text.removesuffix("*")
        if unknown := _NOT_A_RESIDUE.search(text):
            raise FoldError(f"the row on line {row.line_number} has the character {unknown[0]!r}, which is not A3M.")
        codes = np.frombuffer(text.encode(), np.uint8)
        columns = np.flatnonzero((codes < ord("a")) & (codes != ord(".")))
        if not letters:
            require_size(len(columns), 1)
            if not len(columns) or not text.replace("-", "").replace(".", "").isupper():
                raise FoldError(
                    f"the query, on line {row.line_number}, is empty or has lower-case letters, which in A3M mark "
                    "insertions. Write it in capitals."
                )
        elif len(columns) != len(letters[0]):
            raise FoldError(
                f"the row on line {row.line_number} has {len(columns)} aligned columns, and the query has "
                f"{len(letters[0])}. In A3M all rows have as many capitals and '-' as the query. "
                "To fold several chains, give them in a .fasta file."
            )
        letters.append(codes[columns])
        deletions.append((np.diff(columns, prepend=-1) - 1).clip(max=2**16 - 1).astype(np.uint16))
    return Alignment(np.stack(letters), np.stack(deletions), keys)


def _query(alignment: Alignment) -> str:
    query = bytes(alignment.letters[0]).decode()
    if "-" in query:
        raise FoldError(
            "the alignment's first row has gaps, but in A3M it is the protein itself. "
            "Convert the file, for instance with HH-suite's reformat.pl."
        )
    return query


def _query_of(alignment: Alignment, description: str) -> Molecule:
    with located("the query"):
        return replace(polymer("protein", _query(alignment), description=description), alignment=alignment)


def _of(molecule: Molecule, alignment: Alignment) -> Alignment:
    """The alignment, if its query is the molecule. Tools differ in the letter that they give a modified residue."""
    query, modified = _query(alignment), dict(molecule.modifications)
    if len(query) != len(molecule.sequence):
        difference = f"has {len(query)} residues, and the chain {len(molecule.sequence)}"
    else:
        pairs = enumerate(zip(query, molecule.sequence, strict=True), 1)
        wrong = [(at, pair) for at, pair in pairs if pair[0] != pair[1] and "X" not in pair and at not in modified]
        if not wrong:
            return alignment
        position, (theirs, ours) = wrong[0]
        difference = f"has {theirs} at position {position}, and the chain {ours}"
    raise FoldError(
        f"the alignment is of another protein: its first row {difference}. "
        "Give an alignment whose first row is the chain's sequence."
    )


def _select(alignment: Alignment, rows: Iterable[int]) -> Alignment:
    rows = list(rows)
    return Alignment(alignment.letters[rows], alignment.deletions[rows], [alignment.keys[row] for row in rows])


def _split(alignment: Alignment, lengths: Sequence[int]) -> Iterator[Alignment]:
    """Each protein's columns. A row that covers several proteins pairs them."""
    if len(lengths) == 1:
        yield alignment
        return
    spans = [slice(start, end) for start, end in itertools.pairwise([0, *itertools.accumulate(lengths)])]
    covers = np.stack([(alignment.letters[:, span] != GAP).any(axis=1) for span in spans])
    keys = [f"row {row}" if count > 1 else None for row, count in enumerate(covers.sum(axis=0))]
    for span, covered in zip(spans, covers, strict=True):
        part = Alignment(alignment.letters[:, span], alignment.deletions[:, span], keys)
        query, *hits = np.flatnonzero(covered).tolist() or [0]
        # Each protein's unpaired rows begin with the query again.
        is_query = (part.letters == part.letters[query]).all(axis=1)
        yield _select(part, [query, *(row for row in hits if keys[row] or not is_query[row])])

"""Read protein chains from FASTA, as editors and web sites save it."""

from __future__ import annotations

import codecs
import re
import string
from dataclasses import dataclass
from pathlib import Path

from shardtensor._cli.fold.errors import FoldError

EXAMPLE = Path(__file__).with_name("barnase_barstar.fasta")

#: Over all chains. One pair tensor of the released model then takes 1.5 TiB in fp32, so more is
#: far likelier to be a sequence database than a complex.
MAX_RESIDUES = 40_000
_MAX_BYTES = 16 * 2**20

_UNKNOWN_LETTER = re.compile("[^ACDEFGHIKLMNPQRSTVWYXacdefghiklmnpqrstvwyx]")
# Byte-order marks turn up mid-file when files are joined; the rest come with text copied from web pages.
_INVISIBLE = re.compile("[\ufeff\u200b\u2060\u00ad\x1a]")
_ADVICE = {
    "*": "A '*' may only end a chain.",
    ">": "A header must start its line.",
    **dict.fromkeys("-.", "Remove the alignment's gaps."),
    **dict.fromkeys(string.digits, "Remove the numbering."),
}


@dataclass(frozen=True)
class Chain:
    name: str
    header: str
    sequence: str


def read_fasta(path: Path) -> list[Chain]:
    """Every chain in the file: one for each record, or for each part of it between colons."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise FoldError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        return _parse(_decode(data))
    except FoldError as error:
        raise FoldError(f"{path}: {error}") from None


def chain_name(index: int) -> str:
    """A to Z, then AA, AB and so on: never two names that differ only in case."""
    return (chain_name(index // 26 - 1) if index >= 26 else "") + string.ascii_uppercase[index % 26]


def looks_like_dna(sequence: str) -> bool:
    """A, C, G, T and N are amino acids too, so this can only be a suspicion."""
    return len(sequence) >= 20 and set("ACGT") <= set(sequence) <= set("ACGTN")


def _decode(data: bytes) -> str:
    if len(data) > _MAX_BYTES:
        raise FoldError(f"the file is over {_MAX_BYTES // 2**20} MiB, and the limit is {MAX_RESIDUES:,} residues.")
    if data.startswith(b"\x1f\x8b"):
        raise FoldError("the file is compressed. Unpack it with gunzip first.")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        try:
            text = data.decode("utf-8")
        except UnicodeDecodeError:
            text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
    if "\0" in text or text.startswith("{\\rtf"):
        raise FoldError("this is not a plain text file. Save it as FASTA text, in UTF-8.")
    return _INVISIBLE.sub("", text)


def _parse(text: str) -> list[Chain]:
    parts: list[tuple[str, str]] = []
    for number, (header, body) in enumerate(_records(text), 1):
        record = f"record {number}" + (f" ({_shorten(header)!r})" if header else "")
        sequences = body.split(":")
        for index, sequence in enumerate(sequences, 1):
            where = record if len(sequences) == 1 else f"{record}, chain {index}"
            parts.append((header, _checked(sequence.removesuffix("*"), where)))
    if not parts:
        raise FoldError("the file holds no sequence.")
    length = sum(len(sequence) for _, sequence in parts)
    if length == 1:
        raise FoldError("the file holds one residue, and ESMFold2 needs at least two.")
    if length > MAX_RESIDUES:
        raise FoldError(
            f"{length:,} residues are over the limit of {MAX_RESIDUES:,}. All records are folded as one complex."
        )
    return [Chain(chain_name(index), header, sequence) for index, (header, sequence) in enumerate(parts)]


def _records(text: str) -> list[tuple[str, str]]:
    """Each header with its letters."""
    records: list[tuple[str | None, list[str]]] = []
    # Not splitlines(), which would also break a header at a form feed or a Unicode separator.
    for number, line in enumerate(map(str.strip, re.split(r"\r\n|\r|\n", text)), 1):
        if not line or line.startswith((";", "#")):
            continue
        if not line.startswith(">"):
            records = records or [(None, [])]
            records[-1][1].extend(line.split())
        elif records and records[0][0] is None:
            # A title such as "Test file" spells amino acids, and would be folded as a chain.
            raise FoldError(
                f"there is text before the first header, on line {number}. "
                "Delete it or, if it is a sequence, give it a '>' header."
            )
        else:
            records.append(("".join(c if c.isprintable() else " " for c in line[1:]).strip(), []))
    return [(header or "", "".join(words)) for header, words in records]


def _checked(sequence: str, where: str) -> str:
    if not sequence:
        raise FoldError(f"{where} has no sequence.")
    if unknown := _UNKNOWN_LETTER.search(sequence):
        advice = _ADVICE.get(unknown[0], "Use the 20 standard amino acids, and X for any other residue.")
        raise FoldError(f"{where} has the unknown letter {unknown[0]!r} at position {unknown.start() + 1}. {advice}")
    return sequence.upper()


def _shorten(header: str) -> str:
    return header if len(header) <= 60 else header[:57] + "..."

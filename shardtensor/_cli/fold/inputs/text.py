"""Files as text, and text as FASTA records."""

from __future__ import annotations

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from shardtensor._cli.fold.errors import FoldError, printable, quoted
from shardtensor._cli.fold.inputs.description import require_size

MIB = 2**20
#: For files that may hold alignments.
MAX_BYTES = 512 * MIB

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}
# Byte-order marks turn up mid-file when files are joined; the rest come with text copied from web pages.
_INVISIBLE = re.compile("[\ufeff\u200b\u2060\u00ad\x1a]")
# MMseqs2 ends each alignment with a null byte.
_NULL_AFTER_LINE = re.compile("(?<=[\r\n])\0(?=[>\r\n]|$)")
# Chat windows and web pages put a fence around a file's text.
_FENCED = re.compile(r"\s*```\w*[ \t]*(?=[\r\n])(.*)```\s*", re.S)
# Not splitlines(), which would also break a header at a form feed or a Unicode separator.
_LINE = re.compile(r"([^\r\n]*)(?:\r\n|\r|\n|$)")


class Record(NamedTuple):
    header: str | None  # None for lines before any header
    lines: list[str]
    line_number: int


def uncompressed(path: Path) -> Path:
    """The name without a suffix such as ``.gz``."""
    return path.with_suffix("") if path.suffix.lower() in _OPENERS else path


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    from bs4 import UnicodeDammit

    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            data = file.read(limit + 1)
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise FoldError(f"cannot read the file: {getattr(error, 'strerror', None) or error}.") from None
    if len(data) > limit:
        raise FoldError(f"the file is over the limit of {limit // MIB} MiB for its format.")
    if not data:
        return ""
    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    text = _NULL_AFTER_LINE.sub("", text) if "\0" in text else text
    if "\0" in text or text.startswith("{\\rtf"):
        raise FoldError("this is not a plain text file. Save it as text, in UTF-8; or, if it is compressed, unpack it.")
    if not text.isascii() or "\x1a" in text:
        text = _INVISIBLE.sub("", text).replace("\u00a0", " ")
    return fenced[1] if (fenced := _FENCED.fullmatch(text)) else text


class Folder:
    """Finds the files that an input names, and remembers them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.named: set[Path] = set()

    def find(self, name: str) -> Path:
        """AlphaFold 3 looks beside the input, and Boltz in the current folder."""
        for path in (self.path / name, Path(name), self.path / name.replace("\\", "/")):
            try:
                if path.expanduser().is_file():
                    self.named.add(path.expanduser().resolve())
                    return path.expanduser()
            except (OSError, RuntimeError):  # Such as a name that is too long, or an unknown user's home.
                continue
        raise FoldError(
            f"there is no file {quoted(name)}, beside the input or in the current folder. Correct the path."
        )


def records(text: str) -> Iterator[Record]:
    """Each header with the lines below it. Blank lines and comments are left out."""
    record = None
    for number, match in enumerate(_LINE.finditer(text), 1):
        line = match[1].strip()
        if line.startswith(">"):
            if record:
                yield record
            record = Record(printable(line[1:]), [], number)
        elif line and not _is_comment(line, record):
            record = record or Record(None, [], number)
            record.lines.append(line)
            require_size(len(record.lines), 1)  # Each line holds a residue at least.
    if record:
        yield record


def _is_comment(line: str, record: Record | None) -> bool:
    """A wrapped SMILES may break just before a triple bond."""
    if line.startswith("#") and record and record.lines and re.search("smiles|ligand", record.header or "", re.I):
        return not re.fullmatch(r"#[CN\[]\S*", line)
    return line.startswith((";", "#"))

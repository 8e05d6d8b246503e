"""What an input file asks to fold, whatever its format."""

from __future__ import annotations

import itertools
import re
import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from shardtensor._cli.fold.errors import FoldError, quoted

#: One pair tensor of the released model then takes 1.5 TiB in fp32, so more is
#: far likelier to be a sequence database than a complex.
MAX_TOKENS = 40_000
MAX_CHAINS = 2_000

Kind = Literal["protein", "dna", "rna", "ligand"]

# Printable ASCII without the comma, which parts chain ids in mmCIF's lists.
_CHAIN_ID = re.compile(r"[!-+\--~]{1,32}")


@dataclass(frozen=True, eq=False)
class Alignment:
    """Homologues of one protein, which is the first row."""

    letters: np.ndarray  # [rows, residues], as ASCII codes
    deletions: np.ndarray  # [rows, residues]: how many residues the homologue has before the column, and the query not
    keys: Sequence[str | None]  # Rows of different chains with the same key are paired.


@dataclass(frozen=True)
class Molecule:
    """A polymer has a sequence, and a ligand has CCD codes or a SMILES. Equal molecules are one entity."""

    kind: Kind
    sequence: str = ""
    modifications: tuple[tuple[int, str], ...] = ()  # sorted pairs of a position, from 1, and a CCD code
    codes: tuple[str, ...] = ()
    smiles: str = ""
    description: str = field(default="", compare=False)
    alignment: Alignment | None = field(default=None, compare=False, repr=False)

    @property
    def residues(self) -> int:
        return len(self.sequence) or len(self.codes) or 1


class Site(NamedTuple):
    """One end of a covalent bond."""

    chain: str
    residue: int  # from 1
    atom: str


@dataclass
class Complex:
    """A reader fills it in, and it refuses to grow past the limits."""

    name: str = ""
    chains: dict[str, Molecule] = field(default_factory=dict)
    bonds: list[tuple[Site, Site]] = field(default_factory=list)
    seeds: tuple[int, ...] = ()
    #: The user's own chemical components, as mmCIF text.
    dictionary: str = ""
    #: What the file asks for and the fold will not do.
    warnings: list[str] = field(default_factory=list)
    residues: int = 0

    def add(self, molecule: Molecule, ids: Sequence[str]) -> None:
        """Add one copy of the molecule for each id."""
        if not ids:
            raise FoldError("the list of chain ids is empty.")
        require_size(self.residues + len(ids) * molecule.residues, len(self.chains) + len(ids))
        for chain in ids:
            if not _CHAIN_ID.fullmatch(chain):
                raise FoldError(
                    f"the chain id {quoted(chain)} must be 1 to 32 ASCII characters, with no space or comma. "
                    "For several copies, give a list of ids."
                )
            if chain in self.chains:
                raise FoldError(f"the chain id {quoted(chain)} is used twice. Give each chain its own.")
            self.chains[chain] = molecule
        self.residues += len(ids) * molecule.residues

    def add_copies(self, molecule: Molecule, count: int) -> None:
        """Add copies of the molecule under the next free ids."""
        require_size(self.residues + count * molecule.residues, len(self.chains) + count)
        self.add(molecule, list(itertools.islice(free_ids(self.chains), count)))

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def ignore(self, what: str) -> None:
        self.warn(f"ESMFold2 cannot use {what}, so they are ignored.")

    def ignore_search(self) -> None:
        """In AlphaFold 3 and Boltz, a protein with no word about its alignment asks for a search."""
        self.warn("no homologues are searched for, so a protein without an alignment folds from its sequence alone.")


def require_size(tokens: int, chains: int) -> None:
    advice = "Everything in a file is folded as one complex; put separate jobs in separate files."
    if chains > MAX_CHAINS:
        raise FoldError(f"there are more chains than the limit of {MAX_CHAINS:,}. {advice}")
    if tokens > MAX_TOKENS:
        raise FoldError(f"there are more residues and ligand atoms than the limit of {MAX_TOKENS:,}. {advice}")


def free_ids(taken: Mapping[str, object] | set[str]) -> Iterator[str]:
    """A to Z, then AA, AB and so on, without those taken."""
    for length in itertools.count(1):
        names = map("".join, itertools.product(string.ascii_uppercase, repeat=length))
        yield from (name for name in names if name not in taken)

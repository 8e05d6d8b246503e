"""A complex down to its atoms, in the order and with the tokens that ESMFold2 was trained on.

A token is a standard residue, or one atom of a ligand or of a modified residue.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from shardtensor._cli.fold.errors import FoldError, located, quoted
from shardtensor._cli.fold.features.components import Atom, Component, Dictionary, from_smiles
from shardtensor._cli.fold.inputs.description import Complex, Molecule, Site, require_size

#: The atoms that link a residue to the next, and to the one before.
BACKBONE_LINKS = {"protein": ("C", "N"), "dna": ("O3'", "P"), "rna": ("O3'", "P")}

_SUGAR_AND_PHOSPHATE = ("P", "OP1", "OP2", "O5'", "C5'", "C4'", "O4'", "C3'", "O3'", "C2'", "O2'", "C1'")


@dataclass(frozen=True)
class Residue:
    """A residue of a polymer, or one component of a ligand."""

    number: int  # from 1 in its chain
    component: Component  # with only the atoms that this residue keeps
    is_standard: bool
    first_atom: int
    first_token: int

    @property
    def tokens(self) -> int:
        return 1 if self.is_standard else len(self.component.atoms)

    def offset_of(self, name: str) -> int | None:
        return next((offset for offset, atom in enumerate(self.component.atoms) if atom.name == name), None)

    def token_at(self, offset: int) -> int:
        return self.first_token + (0 if self.is_standard else offset)


@dataclass(frozen=True)
class Chain:
    id: str
    molecule: Molecule
    entity: int  # from 0
    copy: int  # from 0 in its entity
    residues: tuple[Residue, ...]

    @property
    def tokens(self) -> int:
        return sum(residue.tokens for residue in self.residues)


@dataclass(frozen=True)
class BondedAtom:
    chain: Chain
    residue: Residue
    offset: int  # among the residue's atoms


@dataclass(frozen=True)
class Assembly:
    chains: tuple[Chain, ...]
    #: Those that the input lists, and so not those of a backbone or within a component.
    bonds: tuple[tuple[BondedAtom, BondedAtom], ...]
    tokens: int
    atoms: int
    #: The bonds within each component, by its code. It is empty if all are standard residues.
    component_bonds: Mapping[str, Sequence[tuple[str, str, str]]]

    def residues(self) -> Iterator[tuple[Chain, Residue]]:
        return ((chain, residue) for chain in self.chains for residue in chain.residues)


def assemble(described: Complex, seed: int) -> Assembly:
    """Look up or build every component. The seed decides the reference shapes of SMILES ligands."""
    dictionary = Dictionary(described.dictionary)
    sites = {site for bond in described.bonds for site in bond}
    bonded_chains = {site.chain for site in sites}
    copies: dict[Molecule, list[str]] = {}
    entities: dict[Molecule, int] = {}
    built: dict[str, Component] = {}
    chains: dict[str, Chain] = {}
    tokens = atoms = 0
    for name, molecule in described.chains.items():
        residues = []
        with located(f"chain {name}"):
            if molecule.smiles and molecule.smiles not in built:
                # No code of the dictionary has four characters, or more than five.
                code = f"LIG{len(built) + 1}" if len(built) < 9 else f"LIG{len(built) + 1:03}"
                built[molecule.smiles] = from_smiles(molecule.smiles, code, seed)
            for number, (component, is_standard) in enumerate(_components(molecule, dictionary, built), 1):
                is_linked = name in bonded_chains if molecule.kind == "ligand" else number < molecule.residues
                if is_linked and not is_standard:
                    kept = [a for a in component.atoms if not a.leaves or Site(name, number, a.name) in sites]
                    component = replace(component, atoms=tuple(kept) or component.atoms)
                residues.append(Residue(number, component, is_standard, atoms, tokens))
                tokens, atoms = tokens + residues[-1].tokens, atoms + len(component.atoms)
                require_size(tokens, 1)
        entity, earlier = entities.setdefault(molecule, len(entities)), copies.setdefault(molecule, [])
        # The alignment is large, and only the features need it.
        chains[name] = Chain(name, replace(molecule, alignment=None), entity, len(earlier), tuple(residues))
        earlier.append(name)
    if tokens < 2:
        raise FoldError("ESMFold2 needs at least two residues or ligand atoms.")
    bonds = []
    for first, second in dict.fromkeys(described.bonds):
        with located(f"the bond from {_shown(first)} to {_shown(second)}"):
            if first == second:
                raise FoldError("an atom cannot be bonded to itself.")
            bonds.append((_find(chains, first), _find(chains, second)))
    return Assembly(tuple(chains.values()), tuple(bonds), tokens, atoms, _component_bonds(chains.values(), dictionary))


def _component_bonds(chains: Iterable[Chain], dictionary: Dictionary) -> dict[str, Sequence[tuple[str, str, str]]]:
    """A program that finds some components' bonds in a file looks up no others, so these are all or none."""
    residues = [residue for chain in chains for residue in chain.residues]
    unusual = {residue.component.code: residue.component.bonds for residue in residues if not residue.is_standard}
    standard = sorted({residue.component.code for residue in residues} - set(unusual)) if unusual else []
    return {**{code: dictionary[code].bonds for code in standard}, **unusual}


def _components(
    molecule: Molecule, dictionary: Dictionary, built: Mapping[str, Component]
) -> Iterator[tuple[Component, bool]]:
    """Each residue's component, and whether it is a standard one."""
    if molecule.smiles:
        yield built[molecule.smiles], False
    yield from ((dictionary[code], False) for code in molecule.codes)
    modified = dict(molecule.modifications)
    for number, letter in enumerate(molecule.sequence, 1):
        if number in modified:
            yield dictionary[modified[number]], False
        elif molecule.kind == "protein":
            yield _amino_acid(letter), True
        else:
            yield _nucleotide(f"D{letter}" if molecule.kind == "dna" else letter, dictionary), True


@functools.cache
def _amino_acid(letter: str) -> Component:
    from transformers.models.esmfold2 import protein_utils as tables

    code = tables.PROTEIN_1TO3[letter]
    charges, positions = tables.PROTEIN_CHARGED_ATOMS, tables.PROTEIN_REF_POS[code]
    names = tables.PROTEIN_HEAVY_ATOMS[code]
    return Component(code, tuple(Atom(name, name[0], charges.get((code, name), 0), positions[name]) for name in names))


@functools.lru_cache(maxsize=16)
def _nucleotide(code: str, dictionary: Dictionary) -> Component:
    if code in ("N", "DN"):  # The model takes no shape for an unknown one.
        return Component(code, tuple(Atom(n, n[0]) for n in _SUGAR_AND_PHOSPHATE if (code, n) != ("DN", "O2'")))
    return Component(code, tuple(atom._replace(charge=0) for atom in dictionary[code].atoms if atom.name != "OP3"))


def _shown(site: Site) -> str:
    return quoted(f"{site.chain} {site.residue} {site.atom}")


def _find(chains: Mapping[str, Chain], site: Site) -> BondedAtom:
    if (chain := chains.get(site.chain)) is None:
        raise FoldError(f"there is no chain {quoted(site.chain)}.")
    if site.residue > len(chain.residues):
        raise FoldError(f"the residues of chain {chain.id} run from 1 to {len(chain.residues)}.")
    residue = chain.residues[site.residue - 1]
    if (offset := residue.offset_of(site.atom)) is None:
        names = " ".join(atom.name for atom in residue.component.atoms)
        raise FoldError(f"{residue.component.code} has no atom {quoted(site.atom)}. Its heavy atoms are {names}.")
    return BondedAtom(chain, residue, offset)

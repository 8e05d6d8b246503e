"""Small inputs, and the steps from a file to the model's features."""

import json

from shardtensor._cli.fold.features.assembly import assemble
from shardtensor._cli.fold.features.tensors import featurise
from shardtensor._cli.fold.inputs.fasta import read_fasta
from shardtensor._cli.fold.inputs.formats import jobs_in
from shardtensor._cli.fold.inputs.text import Folder

LONG, SHORT = "MKTAYIAKQRQISFVKSHFSRQ", "GSHMWQ"
HOMOLOGUES = f">query\n{LONG}\n>one\nMKSAYIAKQ-QISFVKSHFSRE\n>two\nMRTAYIggAKQRQLSFVKAHFSR-\n"
#: Every kind of token.
MIXED = ">protein|a\nMK(SEP)AY\n>dna|b\nGAT\n>ligand|c\nCC(=O)[O-]\n>Z|ccd\nZN\n"


def read(folder, name, content):
    (path := folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    [reader] = jobs_in(path, Folder(folder))
    return reader()


def alphafold3(*sequences, **others):
    return json.dumps({"name": "job", "sequences": sequences, "dialect": "alphafold3", "version": 2} | others)


def features_of(described, rows=1024, seed=0):
    """The assembly and features of a complex, or of FASTA text."""
    if isinstance(described, str):
        described = read_fasta(described, None)
    assembly = assemble(described, seed)
    return assembly, featurise(assembly, [molecule.alignment for molecule in described.chains.values()], rows, seed)

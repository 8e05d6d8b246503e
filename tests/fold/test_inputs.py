"""Input files, as other tools write them and as people save them."""

import gzip
import itertools
import json
import lzma

import pytest

from shardtensor._cli.fold.errors import FoldError
from shardtensor._cli.fold.inputs.description import MAX_CHAINS, MAX_TOKENS, Molecule, free_ids
from shardtensor._cli.fold.inputs.formats import jobs_in
from shardtensor._cli.fold.inputs.text import Folder
from tests.fold.samples import HOMOLOGUES, LONG, SHORT, alphafold3, read

CLEAN = ">first\nMKTAYIAK\n>second é\nGSHMX\n"


def protein(sequence, *modifications):
    return Molecule("protein", sequence, modifications)


def ccd(*codes):
    return Molecule("ligand", codes=codes)


def smiles(text):
    return Molecule("ligand", smiles=text)


def rows(molecule):
    return [bytes(row).decode() for row in molecule.alignment.letters]


FORMS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "joined files with boms": CLEAN.replace(">", "\ufeff>"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "lower case": CLEAN.lower(),
    "no final newline": CLEAN.rstrip(),
    "wrapped and blank lines": "\n\n>first\n\nMKT\nAYI\n\nAK\n\n>second é\nGS\nHMX\n\n",
    "spaces": "  > first \n MKTA YIAK\t\n>second\té\nGS\u00a0HM\u200bX \n",
    "stop codons": ">first\nMKTAYIAK*\n>second é\nGSHMX\n*\n",
    "fenced": f"```fasta\n{CLEAN}```\n",
    "comments": "; a note\n# another\n" + CLEAN,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_way_of_saving_fasta_reads_the_same(tmp_path, form):
    chains = read(tmp_path, "in.fasta", FORMS[form]).chains
    assert chains == {"A": protein("MKTAYIAK"), "B": protein("GSHMX")}
    assert [molecule.description for molecule in chains.values()] == ["first", "second é"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("mkt*:\nGS\nH", {"A": protein("MKT"), "B": protein("GSH")}),
        ("MKTAYIAKQR QISFVKSHFS\nRQ", {"A": protein(LONG)}),
        (">a:b\nMK:GS\n>c\nW", {"A": protein("MK"), "B": protein("GS"), "C": protein("W")}),
        (">sp|P00648|RNBR_BACAM\nGAGAGAGA", {"A": protein("GAGAGAGA")}),
        (">peptide\nALAVAL", {"A": protein("ALAVAL")}),
        (">hairpin\nGGAUUCC", {"A": Molecule("rna", "GGAUUCC")}),
        (
            ">H|protein|empty\nGATTACA\n>L|CCD\natp\n>1|smiles|\nCCN\n>D|dna\ngat\n>other\nMK",
            {"H": protein("GATTACA"), "L": ccd("ATP"), "1": smiles("CCN"), "D": Molecule("dna", "GAT")}
            | {"A": protein("MK")},
        ),
        (
            ">protein|name=kinase\n(ACE)K(SEP)A\n>ligand|name=L\nCC(=O)[O-]\n>rna|hairpin\nG(PSU)",
            {"A": protein("XKXA", (1, "ACE"), (3, "SEP")), "L": smiles("CC(=O)[O-]")}
            | {"B": Molecule("rna", "GN", ((2, "PSU"),))},
        ),
        (
            ">0XYZ_1|Chains A, C[auth H]|DNA ligase|Human (9606)\nMK\n>0XYZ_2|Chain B|DNA (5'-D(*AP*AP*X)-3')|\nAAX\n"
            ">0XYZ_3|Chain R|RNA (5'-R(*GP*C)-3')|\nGC\n>0ABC_1|Chain A|Another entry|\nWW",
            {"A": protein("MK"), "H": protein("MK"), "B": Molecule("dna", "AAN"), "R": Molecule("rna", "GC")}
            | {"C": protein("WW")},
        ),
        (">L|smiles\nCC\n#N\n# a nitrile", {"L": smiles("CC#N")}),
        (">pdb|0xyz|A D\nMK", {"A": protein("MK"), "D": protein("MK")}),
    ],
    ids=range(11),
)
def test_fasta_headers_give_each_chain_its_type_and_id(tmp_path, text, expected):
    assert list(read(tmp_path, "in.fasta", text).chains.items()) == list(expected.items())


def test_chais_glycans_are_linked_as_written(tmp_path):
    found = read(tmp_path, "in.fasta", ">glycan|g\nNAG(4-1 BMA(3-1 MAN)(6-1 MAN))")
    assert found.chains == {"A": ccd("NAG", "BMA", "MAN", "MAN")}
    assert [(*a[1:], *b[1:]) for a, b in found.bonds] == [(1, "O4", 2, "C1"), (2, "O3", 3, "C1"), (2, "O6", 4, "C1")]


def test_control_characters_neither_end_a_header_nor_stay_in_it(tmp_path):
    assert read(tmp_path, "in.fasta", ">one\x0cAAA\u2028CCC\x1b\nMK").chains["A"].description == "one AAA CCC"


@pytest.mark.parametrize(
    "text",
    [
        HOMOLOGUES,
        f"#a family\n>ss_pred\nCCHH\n{HOMOLOGUES}\0",
        HOMOLOGUES.replace("AYI", "AYI\r\n"),
        f"#22\t1\n{HOMOLOGUES}",
    ],
    ids=["clean", "HH-suite and MMseqs2", "wrapped", "ColabFold"],
)
def test_an_alignment_is_one_chain(tmp_path, text):
    [molecule] = read(tmp_path, "in.a3m", text).chains.values()
    assert molecule == protein(LONG)
    assert rows(molecule) == [LONG, "MKSAYIAKQ-QISFVKSHFSRE", "MRTAYIAKQRQLSFVKAHFSR-"]


@pytest.mark.parametrize("name", ["in.a3m", "in.fasta"])
def test_colabfolds_header_parts_an_alignment_into_chains(tmp_path, name):
    text = "#3,2\t1,2\r\n>101\t102\nMKTGS\n>p\tq\nMRTaGA\n>101\nMKT--\n>u\nLKT--\n>102\n---GS\n>v\n---AS\n"
    chains = read(tmp_path, name, text).chains
    assert chains == {"A": protein("MKT"), "B": protein("GS"), "C": protein("GS")}
    assert (rows(chains["A"]), rows(chains["C"])) == (["MKT", "MRT", "LKT"], ["GS", "GA", "AS"])
    first, second = chains["A"].alignment, chains["B"].alignment
    assert first.keys[1] == second.keys[1] is not None and first.keys[2] is second.keys[2] is None
    assert second.deletions.tolist() == [[0, 0], [1, 0], [0, 0]]


@pytest.mark.parametrize(("name", "pack"), [("h.a3m", bytes), ("h.a3m.gz", gzip.compress), ("h.xz", lzma.compress)])
def test_alphafold3_json(tmp_path, name, pack):
    (tmp_path / name).write_bytes(pack(HOMOLOGUES.encode()))
    change = {"ptmType": "SEP", "ptmPosition": 13}
    text = alphafold3(
        {"protein": {"id": ["H", "L"], "sequence": LONG, "unpairedMsaPath": name, "modifications": [change]}},
        {"rna": {"id": "R", "sequence": "GA", "unpairedMsa": None}},
        {"ligand": {"id": "G", "ccdCodes": ["NAG", "BMA"]}},
        {"ligand": {"id": "S", "smiles": "C/C=C\\C"}},
        modelSeeds=[3, 4],
        bondedAtomPairs=[[["H", 2, "NZ"], ["G", 1, "C1"]]],
    )
    found = read(tmp_path, "in.json", text)
    others = {"R": Molecule("rna", "GA"), "G": ccd("NAG", "BMA"), "S": smiles("C/C=C\\C")}
    assert found.chains == dict.fromkeys("HL", protein(LONG, (13, "SEP"))) | others
    assert len(rows(found.chains["L"])) == 3
    assert (found.seeds, found.bonds, found.warnings) == ((3, 4), [(("H", 2, "NZ"), ("G", 1, "C1"))], [])


def test_the_json_of_alphafolds_server(tmp_path):
    sequences = [
        {"proteinChain": {"sequence": "MS", "count": 2, "modifications": [{"ptmType": "CCD_SEP", "ptmPosition": 2}]}},
        {"dnaSequence": {"sequence": "GAT", "count": 1}},
        {"ligand": {"ligand": "CCD_ATP", "count": 1}},
        {"ion": {"ion": "MG", "count": 2}},
    ]
    found = read(tmp_path, "job.json.txt", json.dumps([{"name": "x", "modelSeeds": ["42"], "sequences": sequences}]))
    expected = [protein("MS", (2, "SEP"))] * 2 + [Molecule("dna", "GAT"), ccd("ATP"), ccd("MG"), ccd("MG")]
    assert (found.chains, found.seeds) == (dict(zip("ABCDEF", expected, strict=True)), (42,))


def test_boltz_yaml_keeps_words_that_yaml_would_take_for_other_things(tmp_path):
    (tmp_path / "hits.csv").write_text("sep=;\nKey;Sequence\n-1;MS\n9606;LaS\n;M-\n")
    text = """
sequences:
  - protein: &first {id: [N, Y], sequence: MS, msa: hits.csv, modifications: [{position: 2, ccd: SEP}]}
  - protein: {<<: *first, id: ON}
  - ligand: {id: 1, ccd:\u00a0010}
  - ligand: {id: "2", smiles: NO}
constraints:
  - bond: {atom1: [N, 1, N], atom2: [1, 1, C]}
"""
    found = read(tmp_path, "in.yml", text)
    copies = dict.fromkeys(("N", "Y", "ON"), protein("MS", (2, "SEP")))
    assert found.chains == copies | {"1": ccd("010"), "2": smiles("NO")}
    assert (rows(found.chains["Y"]), found.chains["Y"].alignment.keys) == (["MS", "LS", "M-"], [None, "9606", None])
    assert (found.bonds, found.warnings) == ([(("N", 1, "N"), ("1", 1, "C"))], [])


BOLTZ = "sequences:\n  - protein: {id: A, sequence: MK, msa: empty}\n"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (BOLTZ + "templates: [{cif: a.cif}]", "templates"),
        (BOLTZ + "properties: [{affinity: {binder: A}}]", "affinity"),
        (BOLTZ + "constraints: [{pocket: {binder: A}}]", "pocket constraints"),
        (BOLTZ + "constraints: [{contact: {token1: [A, 1]}}]", "contact constraints"),
        (BOLTZ + "owner: me", "'owner' is ignored"),
        (BOLTZ.replace("empty", "empty, cyclic: true"), "cyclic"),
        (BOLTZ.replace(", msa: empty", ""), "no homologues are searched for"),
        (alphafold3({"protein": {"sequence": "MK", "pairedMsa": "", "templates": [{"mmcif": "x"}]}}), "templates"),
        (alphafold3({"rna": {"sequence": "GA", "unpairedMsa": ">q\nGA"}}), "alignments of RNA"),
    ],
    ids=lambda value: value[-25:],
)
def test_what_the_model_cannot_honour_is_named(tmp_path, text, named):
    [warning] = read(tmp_path, "in", text).warnings
    assert named in warning


def one_protein(**keys):
    return alphafold3({"protein": {"id": "A", "sequence": SHORT} | keys})


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))
BAD_FILES = [
    ("in.fasta", "# a note", "holds no sequence"),
    ("in.fasta", "\ufeff \r\n\r\n", "the file is empty"),
    ("in.fasta", ">a\n>b\nMK", "line 1 ('>a'): there is no sequence"),
    ("in.fasta", ">a\nMK::GS", "chain 2: there is no sequence"),
    ("in.fasta", ">a\nMK\n>b\nGS H\nMbK", "line 3 ('>b'): unknown letter 'b' at position 5"),
    ("in.fasta", "MKß", "unknown letter 'ß' at position 3"),  # whose upper case is SS
    ("in.fasta", "MK*GS", "A '*' may only end a chain"),
    ("in.fasta", HOMOLOGUES, "give it as an .a3m file"),
    ("in.fasta", "1 MKGS", "Remove the numbering"),
    ("in.fasta", "Test file\n>a\nMK", "text before the first header, on line 1"),
    ("in.fasta", f"Light chain\n{LONG}", "may be a title"),
    ("in.fasta", f"LIGHTCHAIN\n{LONG}", "may be a title"),
    ("in.fasta", "HEAVY CHAIN\nMKT", "may be a title"),
    ("in.fasta", f">a\nlight chain\n{LONG}", "reads like words"),
    ("in.fasta", ">a\nMet Lys Thr Ala Tyr", "three-letter codes"),
    ("in.fasta", ">a\nMET-GLU-LEU", "three-letter codes"),
    ("in.fasta", ">a\nMetLysThr", "three-letter codes"),
    ("in.fasta", ">a\nGATTACA", "could be a nucleic acid or a protein"),
    ("in.fasta", ">A|rna\nGATTACA", "RNA takes A, C, G and U"),
    ("in.fasta", ">B|ligand\nATP", "seems to give a type"),
    ("in.fasta", ">B|smile\nCCN", "seems to give a type"),
    ("in.fasta", ">B|smiles\nCC O", "has a space"),
    ("in.fasta", ">A|protein\nMK\n>A|ccd\nZN", "'A' is used twice"),
    ("in.fasta", ">0XYZ_1|Chains A and C|x\nMK", "list of chains cannot be read"),
    ("in.fasta", ">A|protein|absent.a3m\nMK", "there is no file 'absent.a3m'"),
    ("in.fasta", ">glycan|g\nNAG(4-1 NAG", "glycan"),
    ("in.fasta", gzip.compress(b">a\nMK", mtime=0), "if it is compressed, unpack it"),
    ("in.fasta.gz", b">a\nMK", "cannot read the file"),
    ("in.fasta", "W" * MAX_TOKENS + ":G", "limit of 40,000"),
    ("in.fasta", ">a\nW\n" * (MAX_CHAINS + 1), "limit of 2,000"),
    ("in.fasta", "W" * 2**25, "limit of 16 MiB"),
    ("in.a3m", f">a\n{LONG}\n>b\n{SHORT}", "line 3 has 6 aligned columns, and the query has 22"),
    ("in.a3m", ">a\nMK-T\n>b\nMKAT", "first row has gaps"),
    ("in.a3m", HOMOLOGUES.lower(), "Write it in capitals"),
    ("in.a3m", "#3,3\t1,1\n>101\t102\nMKTGS", "does not fit rows of 5"),
    ("in.a3m", "#5\t999999\n>101\nMKTGS", "limit of 2,000"),
    ("in.a3m", ">101\t102\nMKTGS", "without its first line"),
    ("in.json", one_protein(unpairedMsa=HOMOLOGUES), "of another protein: its first row has 22 residues"),
    ("in.json", one_protein(pairedMsa=">q\nGSHAWQ"), "has A at position 4, and the chain M"),
    ("in.json", one_protein(unpairedMsaPath="absent"), "there is no file"),
    ("in.json", one_protein(unpairedMsaPath="a\0b"), "there is no file"),
    ("in.json", one_protein(modification=[]), "Did you mean 'modifications'?"),
    ("in.json", one_protein(copies=2), "unknown key 'copies'"),
    ("in.json", one_protein(count=2), "count is 2, but 'id' lists 1"),
    ("in.json", one_protein(id="A, B"), "give a list of ids"),
    ("in.json", one_protein(sequence=["MK"]), "sequence must be text"),
    ("in.json", one_protein(modifications=[{"ptmType": "SEP", "ptmPosition": 7}]), "positions run from 1 to 6"),
    ("in.json", one_protein(modifications=[{"ptmType": "SEP", "ptmPosition": 0}]), "a whole number from 1"),
    ("in.json", one_protein(glycans=[{"residues": "NAG", "position": 1}]), "'glycans' does not say"),
    ("in.json", alphafold3({"ligand": {"ccdCodes": ["MG"], "smiles": "C"}}), "exactly one of"),
    ("in.json", alphafold3({"ion": {"ion": "MG", "count": 10**12}}), "limit of 2,000"),
    ("in.json", alphafold3(covalent_bonds=[1]), "unknown key 'covalent_bonds'"),
    ("in.json", '{"sequences": [], "sequences": []}', "appears twice"),
    ("in.json", '{"sequences": [1,]}', "line 1, column"),
    ("in.json", "[" * 30 + "]" * 30, "limit of 20 levels"),
    ("in.json", "[" * 10**6, "limit of 20 levels"),
    ("in.json", one_protein(count=None), "count must be a whole number"),
    ("in.yaml", BOLTZ + "ligand: {id: B, ccd: ZN}", "unknown key 'ligand'"),
    ("in.yaml", "[" * 10**5, "limit of 20 levels"),
    ("in.yaml", ALIAS_BOMB, "limit of 50,000 values"),
    ("in.yaml", "sequences: &all [*all]", "expected an entry"),
    ("in.yaml", "sequences: !!python/object/apply:print [x]", "is not YAML"),
    ("in.yaml", BOLTZ + "    protein: {id: B, sequence: GS}", "line 2: the key 'protein' appears twice"),
    ("in.yaml", "sequences:\n  - protein:\n    id: A\n    sequence: MK", "indent its keys further"),
    ("in.yaml", "sequences:\n  - ligand:\n      id: A\n      smiles: [O-]C", "put a SMILES in single quotes"),
    ("in.yaml", f"{BOLTZ}---\n{BOLTZ}", "2 YAML documents"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=[case[2] for case in BAD_FILES])
def test_a_bad_file_is_refused_with_the_place_and_cause(tmp_path, name, content, message):
    with pytest.raises(FoldError) as error:
        read(tmp_path, name, content)
    assert message in str(error.value)


def test_an_unreadable_path_is_refused(tmp_path):
    with pytest.raises(FoldError, match="cannot read the file: No such file"):
        jobs_in(tmp_path / "absent.fasta", Folder(tmp_path))


def test_chain_ids_never_run_out():
    names = list(itertools.islice(free_ids({"B"}), MAX_CHAINS))
    assert [names[i] for i in (0, 1, 24, 25, 700, 701)] == ["A", "C", "Z", "AA", "ZZ", "AAA"]

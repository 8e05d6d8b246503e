import gzip

import pytest

from shardtensor._cli.fold.errors import FoldError
from shardtensor._cli.fold.fasta import EXAMPLE, MAX_RESIDUES, Chain, chain_name, looks_like_dna, read_fasta

CLEAN = ">first\nMKTAYIAK\n>second é\nGSHMX\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "input.fasta"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_fasta(path)

    return read


FORMS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "joined files with boms": CLEAN.replace(">", "\ufeff>"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "lower case": CLEAN.lower(),
    "no final newline": CLEAN.rstrip(),
    "wrapped and blank lines": "\n\n>first\n\nMKT\nAYI\n\nAK\n\n>second é\nGS\nHMX\n\n",
    "spaces": "  > first \n MKTA YIAK\t\n>second\té\nGS\u00a0HM\u200bX \n",
    "stop codons": ">first\nMKTAYIAK*\n>second é\nGSHMX\n*\n",
    "comments": "; a note\n# another\n" + CLEAN,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_way_of_saving_reads_the_same(read, form):
    assert read(FORMS[form]) == [Chain("A", "first", "MKTAYIAK"), Chain("B", "second é", "GSHMX")]


def test_colons_part_chains_and_a_header_is_optional(read):
    assert read("mkt*:\nGS\nH") == [Chain("A", "", "MKT"), Chain("B", "", "GSH")]
    assert read(">a:b\nMK:GS\n>c\nW") == [Chain("A", "a:b", "MK"), Chain("B", "a:b", "GS"), Chain("C", "c", "W")]


def test_control_characters_neither_end_a_header_nor_stay_in_it(read):
    assert read(">one\x0cAAA\u2028CCC\x1b\nMK") == [Chain("A", "one AAA CCC", "MK")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no sequence"),
        ("\ufeff \r\n\r\n", "holds no sequence"),
        (">a\nM*", "needs at least two"),
        (">a\n>b\nMK", "record 1 ('a') has no sequence"),
        (">a\nMK::GS", "record 1 ('a'), chain 2 has no sequence"),
        (">a\nMK\n>b\nGS H\nMbK", "record 2 ('b') has the unknown letter 'b' at position 5"),
        ("MK:GUS", "record 1, chain 2 has the unknown letter 'U' at position 2"),
        ("MKß", "unknown letter 'ß' at position 3"),  # whose upper case is SS
        ("MK*GS", "'*' at position 3. A '*' may only end a chain"),
        ("MK--GS", "Remove the alignment's gaps"),
        ("1 MKGS", "Remove the numbering"),
        ("Test file\n>a\nMK", "text before the first header, on line 2"),
        (gzip.compress(b">a\nMK", mtime=0), "gunzip"),
        (b"PK\3\4\0\0", "not a plain text file"),
    ],
)
def test_a_bad_file_is_refused_with_the_place_and_cause(read, content, message):
    with pytest.raises(FoldError, match=r"input\.fasta: ") as error:
        read(content)
    assert message in str(error.value)


def test_the_length_limit_counts_all_chains(read):
    assert len(read("A" * (MAX_RESIDUES - 1) + ":G")) == 2
    with pytest.raises(FoldError, match="40,001 residues are over the limit of 40,000"):
        read("A" * MAX_RESIDUES + ":G")
    with pytest.raises(FoldError, match="over 16 MiB"):
        read("A" * 2**25)


def test_an_unreadable_path_is_named(tmp_path):
    for path in (tmp_path / "absent.fasta", tmp_path):
        with pytest.raises(FoldError, match=f"Cannot read {path}"):
            read_fasta(path)


def test_chain_names_never_run_out():
    names = [chain_name(index) for index in range(MAX_RESIDUES)]
    assert [names[i] for i in (0, 25, 26, 62, 701, 702)] == ["A", "Z", "AA", "BK", "ZZ", "AAA"]
    assert len(set(names)) == len(names)
    assert max(map(len, names)) == 4


def test_dna_is_suspected_but_not_a_linker_or_the_example():
    assert looks_like_dna("ATGGCACAGGTTATCAACACG")
    assert not looks_like_dna("GA" * 20)
    assert [(len(c.sequence), looks_like_dna(c.sequence)) for c in read_fasta(EXAMPLE)] == [(110, False), (89, False)]

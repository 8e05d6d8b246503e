"""Load JSON and YAML within limits, and check the values in them."""

from __future__ import annotations

import difflib
import json
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from shardtensor._cli.fold.errors import FoldError, located, quoted
from shardtensor._cli.fold.inputs.description import Site

MAX_DEPTH = 20
#: With YAML's aliases written out.
MAX_VALUES = 50_000

_TOO_DEEP = f"the file is nested deeper than the limit of {MAX_DEPTH} levels."
_REMARKS = ("name", "description", "comment", "comments", "note", "notes", "remarks")
_PART_OF_A_COMPLEX = re.compile("bond|ligand|protein|glycan|modif|smiles|^(dna|rna|ion|msa)", re.I)


def load_json(text: str) -> Any:
    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _require_distinct(key for key, _ in pairs)
        return dict(pairs)

    try:
        document = json.loads(text, object_pairs_hook=mapping)
    except RecursionError:
        raise FoldError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise FoldError(
            f"line {error.lineno}, column {error.colno} is not JSON ({error.msg}). JSON takes straight double quotes, "
            "no comments and no comma after the last item; a backslash in a SMILES or a path must be doubled."
        ) from None
    except ValueError:
        raise FoldError("the file holds a number of thousands of digits.") from None
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        containers = (value.values() if isinstance(value, dict) else value for value in level if _nests(value))
        level = [value for container in containers for value in container if _nests(value)]
    if level:
        raise FoldError(_TOO_DEEP)
    return document


def load_yaml(text: str) -> Any:
    """Scalars stay text: by YAML's own rules, the chain id ``N`` or the SMILES ``NO`` would be false."""
    import yaml

    class Loader(yaml.SafeLoader):
        def compose_mapping_node(self, anchor: Any) -> Any:
            node = super().compose_mapping_node(anchor)
            with located(f"line {node.start_mark.line + 1}"):
                _require_distinct(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
            return node

    Loader.yaml_implicit_resolvers = {
        start: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    try:
        _require_small(yaml.parse(text, Loader))
        documents = [document for document in yaml.load_all(text, Loader) if document is not None]
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:  # The others come from tags such as !!int.
        mark = getattr(error, "problem_mark", None)
        place = f"line {mark.line + 1}, column {mark.column + 1}" if mark else "the file"
        raise FoldError(
            f"{place} is not YAML ({getattr(error, 'problem', None) or error}). "
            "Indent with spaces, and put a SMILES in single quotes."
        ) from None
    if len(documents) != 1:
        raise FoldError(f"the file holds {len(documents)} YAML documents. Give one complex in each file.")
    return documents[0]


def _nests(value: object) -> bool:
    return isinstance(value, dict | list)


def _require_distinct(keys: Iterable[Hashable]) -> None:
    if repeated := [key for key, count in Counter(keys).items() if count > 1]:
        raise FoldError(f"the key {quoted(str(repeated[0]))} appears twice in one entry. Make it two entries.")


def _require_small(events: Iterable[Any]) -> None:
    """Count from the parser's events, before anything is built."""
    import yaml

    values, opened, sizes = 0, [], {}
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_DEPTH:
            raise FoldError(_TOO_DEEP)
        if values > MAX_VALUES:
            raise FoldError(f"the file holds more than the limit of {MAX_VALUES:,} values, with aliases written out.")


def fields(
    value: object, required: Sequence[str] = (), optional: Sequence[str] = (), warnings: list[str] | None = None
) -> dict[str, Any]:
    """The entry's values that are not null, under the keys as they are spelt here.

    An unknown key may describe another molecule than the one that would be folded, so it is refused. With
    ``warnings``, one that resembles neither a known key nor a part of a complex is only named there.
    """
    if not isinstance(value, dict):
        keys = ", ".join(required or optional)
        raise FoldError(f"expected an entry with keys such as {keys}, but found {_shown(value)}.")
    known = {key.lower(): key for key in (*_REMARKS, *required, *optional)}
    _require_distinct(str(key).strip().lower() for key in value)
    found = {}
    for key, item in value.items():
        if item is None and key != "count":  # A null count need not mean one.
            continue
        if spelling := known.get(str(key).strip().lower()):
            found[spelling] = item
        elif close := difflib.get_close_matches(str(key)[:60], [*required, *optional], n=1, cutoff=0.7):
            raise FoldError(f"unknown key {quoted(str(key))}. Did you mean {close[0]!r}?")
        elif warnings is None or _PART_OF_A_COMPLEX.search(str(key)):
            raise FoldError(f"unknown key {quoted(str(key))}. The keys here are {', '.join((*required, *optional))}.")
        else:
            warnings.append(f"the unknown key {quoted(str(key))} is ignored.")
    if missing := [key for key in required if key not in found]:
        raise FoldError(f"{missing[0]!r} is missing or empty. Check its spelling and, in YAML, its indentation.")
    return found


def one_of(value: object, kinds: Sequence[str]) -> tuple[str, Any]:
    """The kind and the content of an entry such as ``{"protein": {...}}``."""
    if isinstance(value, dict) and (empty := [key for key in kinds if value.get(key, True) is None]):
        raise FoldError(f"{empty[0]!r} is empty. In YAML, indent its keys further than itself.")
    given = [(kind, content) for kind, content in fields(value, optional=kinds).items() if kind in kinds]
    if len(given) != 1:
        raise FoldError(f"an entry must hold exactly one of {', '.join(kinds)}.")
    return given[0]


def as_text(value: object, what: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise FoldError(f"{what} must be text, not {_shown(value)}. Put it in quotes.")
    return str(value).strip()


def as_whole(value: object, what: str, lowest: int = 1) -> int:
    digits = re.fullmatch(r"\+?([0-9]{1,18})(\.0*)?", str(value).strip()) if not _nests(value) else None
    if not digits or int(digits[1]) < lowest:
        raise FoldError(f"{what} must be a whole number from {lowest}, of 18 digits at most, not {_shown(value)}.")
    return int(digits[1])


def as_flag(value: object, what: str) -> bool:
    word = "" if _nests(value) else str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise FoldError(f"{what} must be true or false, not {_shown(value)}.")
    return word in ("true", "yes", "on", "1")


def as_list(value: object) -> list[Any]:
    """One item may stand for a list of one."""
    if value is None or value == "":
        return []
    return value if isinstance(value, list) else [value]


def as_texts(value: object, what: str) -> list[str]:
    return [as_text(item, what) for item in as_list(value)]


def as_site(value: object) -> Site:
    if not isinstance(value, list) or len(value) != 3:
        raise FoldError("each end of a bond must be a list of a chain id, a residue number and an atom name.")
    chain, residue, atom = value
    return Site(as_text(chain, "a chain id"), as_whole(residue, "a residue number"), as_text(atom, "an atom name"))


def modifications(entry: dict[str, Any], position_key: str, code_key: str) -> list[tuple[int, str]]:
    with located("modifications"):
        changes = [fields(change, (position_key, code_key)) for change in as_list(entry.get("modifications"))]
        return [(as_whole(each[position_key], position_key), as_text(each[code_key], code_key)) for each in changes]


def description_of(entry: dict[str, Any]) -> str:
    return as_text(entry.get("description", entry.get("name", "")), "description")


def _shown(value: object) -> str:
    if _nests(value):
        return "a list" if isinstance(value, list) else "an entry with keys"
    return quoted(str(value))

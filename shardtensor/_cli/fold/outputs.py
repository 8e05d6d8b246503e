"""Put the structure and its picture on disk, whole or not at all."""

from __future__ import annotations

import secrets
import signal
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from shardtensor._cli.fold.errors import FoldError
from shardtensor._cli.fold.fasta import Chain
from shardtensor._cli.fold.mmcif import to_mmcif
from shardtensor._cli.fold.model import DEMO_NOTICE
from shardtensor._cli.fold.picture import pae_png
from shardtensor._cli.fold.prediction import Prediction


def picture_path(out: Path) -> Path:
    return out.with_suffix(".pae.png")


def check_output(out: Path) -> None:
    """Fail before the fold on whatever would stop its result from being written."""
    if out.suffix.lower() not in (".cif", ".mmcif"):
        raise FoldError(f"--out {out} must name a .cif file: the structure is written as mmCIF.")
    try:
        for path in (out, picture_path(out)):
            if path.is_dir():
                raise FoldError(f"Cannot write {path}: it is a folder.")
        if not out.parent.exists():
            raise FoldError(f"Cannot write {out}: the folder {out.parent} does not exist.")
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise FoldError(f"Cannot write {out}: {error.strerror}.") from None


def write_outputs(out: Path, chains: Sequence[Chain], prediction: Prediction, weights: str | None, seed: int) -> None:
    """Write ``out`` and its picture. ``weights`` is ``None`` for the demo model."""
    if not (prediction.coordinates.isfinite().all() and prediction.atom_plddt.isfinite().all()):
        raise FoldError("The model returned numbers that are not finite, so nothing was written. Check the weights.")
    title = DEMO_NOTICE if weights is None else f"ESMFold2 prediction with the weights {weights} and seed {seed}"
    picture = pae_png(chains, prediction, DEMO_NOTICE if weights is None else None)
    structure = to_mmcif(chains, prediction, title).encode()
    try:
        # The structure comes last, so that whoever waits for it finds the picture too.
        _replace({picture_path(out): picture, out: structure})
    except OSError as error:
        raise FoldError(f"Cannot write {out}: {error.strerror}.") from None


def _replace(files: dict[Path, bytes]) -> None:
    drafts = {path: path.with_name(f".shardtensor-{secrets.token_hex(6)}") for path in files}
    with _signals_deferred():
        try:
            for path, draft in drafts.items():
                draft.write_bytes(files[path])
            for path, draft in drafts.items():
                draft.replace(path)
        finally:
            for draft in drafts.values():
                draft.unlink(missing_ok=True)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """An interruption between two renames would pair a new picture with an old structure."""
    received: list[int] = []
    in_main_thread = threading.current_thread() is threading.main_thread()  # no other may set handlers
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if in_main_thread else ()
    handlers = {number: signal.signal(number, lambda n, _: received.append(n)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for pending in received:
            signal.raise_signal(pending)

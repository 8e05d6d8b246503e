"""The JSON file that sums up a fold."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from shardtensor._cli.fold.features.assembly import Assembly, Chain
from shardtensor._cli.fold.model import DEMO_NOTICE
from shardtensor._cli.fold.outputs.destination import Destination
from shardtensor._cli.fold.outputs.geometry import Flaws
from shardtensor._cli.fold.prediction import Prediction
from shardtensor._cli.fold.settings import Settings


@dataclass(frozen=True)
class Provenance:
    """How a fold came about."""

    source: str
    name: str
    settings: Settings
    ranks: int
    digest: str
    warnings: Sequence[str] = ()

    @property
    def notice(self) -> str | None:
        return DEMO_NOTICE if self.settings.weights is None else None


def to_summary(
    assembly: Assembly,
    ranked: Sequence[Prediction],
    flaws: Sequence[Flaws],
    provenance: Provenance,
    destination: Destination,
) -> str:
    samples = [
        {
            "rank": rank,
            "structure": destination.structure(rank).name,
            "pae": destination.pae(rank).name,
            **_scores(assembly, prediction),
            **found._asdict(),
        }
        for rank, (prediction, found) in enumerate(zip(ranked, flaws, strict=True), 1)
    ]
    summary = {
        "input": provenance.source,
        "name": provenance.name,
        "settings": asdict(provenance.settings) | {"ranks": provenance.ranks},
        "digest": provenance.digest,
        "warnings": list(filter(None, (provenance.notice, *provenance.warnings, flaws[0].warning))),
        "chains": [_describe(chain) for chain in assembly.chains],
        "picture": destination.picture.name,
        "samples": samples,
    }
    return json.dumps(summary, indent=1) + "\n"


def _describe(chain: Chain) -> dict[str, Any]:
    """A chain's tokens are its rows and columns of the PAE matrix."""
    molecule = chain.molecule
    content = {"sequence": molecule.sequence, "ccd": molecule.codes, "smiles": molecule.smiles}
    return {
        "id": chain.id,
        "type": molecule.kind,
        "description": molecule.description,
        **{key: value for key, value in content.items() if value},
        "first_token": chain.residues[0].first_token,
        "tokens": chain.tokens,
    }


def _scores(assembly: Assembly, prediction: Prediction) -> dict[str, Any]:
    starts = [chain.residues[0].first_atom for chain in assembly.chains]
    spans = map(slice, starts, [*starts[1:], assembly.atoms])
    return {
        "seed": prediction.seed,
        "sample": prediction.sample,
        "ranking_score": round(prediction.ranking_score, 4),
        "plddt": round(float(prediction.plddt.mean()), 2),
        "ptm": round(prediction.ptm, 4),
        "iptm": None if prediction.iptm is None else round(prediction.iptm, 4),
        "chain_plddt": [round(float(prediction.plddt[span].mean()), 2) for span in spans],
        "chain_pair_iptm": prediction.chain_pair_iptm.astype(float).round(4).tolist(),
    }

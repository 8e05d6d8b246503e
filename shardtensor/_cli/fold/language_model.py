"""Run ESMFold2's language model on a sharded sequence.

The model would build that sequence as a plain tensor, so every rank would hold the states of all layers for all
residues: megabytes a residue at the released size.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from shardtensor._cli.fold.features.tensors import MOLECULE_TYPES


def language_inputs(features: Mapping[str, Tensor], config: Any) -> dict[str, Tensor]:
    """The protein chains as one text with a word for each residue, and each token's place in it."""
    names = ("mol_type", "asym_id", "residue_index", "input_ids")
    words: list[int] = []
    places, previous = [], None
    for kind, chain, residue, word in zip(*(features[name][0].tolist() for name in names), strict=True):
        if kind == MOLECULE_TYPES["protein"] and (chain, residue) != previous:
            if previous and previous[0] != chain:
                words += [config.eos_token_id, config.bos_token_id]
            words.append(word)
            previous = (chain, residue)
        places.append(len(words))
    text = torch.tensor([[config.bos_token_id, *words, config.eos_token_id]])
    return {"words": text, "chains": (text == config.bos_token_id).cumsum(1) - 1, "places": torch.tensor([places])}


@contextmanager
def states_on_demand(model: Any, inputs: Mapping[str, Tensor], mol_type: Tensor) -> Iterator[Tensor]:
    """A stand-in for ``lm_hidden_states``. An argument would live through the whole trunk; the real ones do not."""

    def supply(*_: object) -> tuple[Tensor]:
        is_protein = mol_type == MOLECULE_TYPES["protein"]
        return (_states(model.esmc, inputs).masked_fill_(~is_protein[..., None, None], 0),)

    with model.language_model.register_forward_pre_hook(supply):
        yield torch.empty(0)


def _states(esmc: Any, inputs: Mapping[str, Tensor]) -> Tensor:
    """``[1, tokens, layers + 1, width]``."""
    words = inputs["words"]
    with torch.autocast(words.device.type, torch.bfloat16, enabled=esmc.dtype == torch.bfloat16):
        layers = esmc(input_ids=words, sequence_id=inputs["chains"], output_hidden_states=True).hidden_states
    stacked = torch.stack(layers, dim=2)
    del layers
    return stacked[:, inputs["places"][0]]

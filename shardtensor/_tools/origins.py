"""Attributing work in backward to the line that made its autograd node, not to the line that says ``backward``."""

from __future__ import annotations

import bisect

import torch

from shardtensor import _torch
from shardtensor._base.sites import Site, current_site
from shardtensor._torch import groups


class Origins:
    def __init__(self) -> None:
        self._first = _torch.next_node_number()
        #: Nodes with a number below ``_bounds[i]`` had been made when ``_sites[i]`` ran an op.
        self._bounds: list[int] = []
        self._sites: list[Site] = []

    def note_op(self) -> None:
        """Note the line of an op. Call it below autograd, where the op's node exists already."""
        bound = _torch.next_node_number()
        if bound > (self._bounds[-1] if self._bounds else self._first) and not _torch.in_backward():
            self._bounds.append(bound)
            self._sites.append(current_site())

    def site(self) -> Site:
        site, node = current_site(), groups.current_node()
        # With gradients on, this is a checkpoint that recomputes, and the user's line is at hand.
        if node is None or torch.is_grad_enabled() or (number := _torch.node_number(node)) < self._first:
            return site
        position = bisect.bisect(self._bounds, number)
        if position == len(self._bounds):
            return site
        return self._sites[position]._replace(op=f"{self._sites[position].op} (backward)")

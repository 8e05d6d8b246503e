"""Distributed attention, in which no rank holds all of the logits."""

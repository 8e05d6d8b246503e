"""Attention over long sequences, in which no rank holds all of the keys."""

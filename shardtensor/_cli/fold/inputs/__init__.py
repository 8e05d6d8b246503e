"""Readers that turn the input files of other folding tools into one description of a complex."""

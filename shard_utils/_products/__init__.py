"""Distributed matrix products and einsums."""

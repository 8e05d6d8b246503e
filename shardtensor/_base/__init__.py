"""Errors, call sites, scopes, observers and trees, which every other folder uses."""

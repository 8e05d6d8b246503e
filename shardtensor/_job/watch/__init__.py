"""Ending a job in which a rank has died, raised, stalled or taken another branch, and saying which."""

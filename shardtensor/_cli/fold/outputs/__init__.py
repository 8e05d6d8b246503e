"""The files that a fold leaves behind."""

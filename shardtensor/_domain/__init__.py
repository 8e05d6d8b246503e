"""``domain_parallel``, and putting samples on a mesh."""

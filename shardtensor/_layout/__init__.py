"""Which rank holds which indices. Nothing here knows about autograd or dispatch."""

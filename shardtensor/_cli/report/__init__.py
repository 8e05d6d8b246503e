"""``shardtensor report``: what to run first on a GPU."""

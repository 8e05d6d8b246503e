"""``shardtensor run``: the first rank runs another package's command, and all ranks run its model."""

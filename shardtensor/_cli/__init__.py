"""The ``shardtensor`` command and its subcommands."""

"""The parts of ``shardtensor fold``. The command is public; these modules are not."""

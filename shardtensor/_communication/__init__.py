"""Moving a tensor's data from one layout to another."""

"""The tensor class, its storage, and conversion to and from other tensors."""

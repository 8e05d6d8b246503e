"""The steps from a description of a complex to the tensors that ESMFold2 takes."""

"""Moving data between ranks, and making the ranks agree."""

"""How parameters' gradients are summed over the domain mesh: alone, under DDP and under FSDP2."""

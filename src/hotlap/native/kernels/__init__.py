"""The operations that run on tensors. Each file lays one kind out in loops and tiles, once for every vector width."""

"""Keeps saved tensors and optimizer state on the host. src/offload plans what moves, and when."""

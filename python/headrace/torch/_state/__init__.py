"""Saves and restores PyTorch's tensors, modules, optimizers and generators."""

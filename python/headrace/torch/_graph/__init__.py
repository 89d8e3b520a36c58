"""Runs and captures PyTorch's operations as part of a program."""

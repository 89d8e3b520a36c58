"""Errors, argument checks, signals and the exit. It imports no other part of the package."""

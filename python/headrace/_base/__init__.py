"""Errors, argument checks, and signal and exit handling. This folder imports no other."""

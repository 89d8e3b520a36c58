"""Saves and restores values that a checkpoint stores with the name of their class."""

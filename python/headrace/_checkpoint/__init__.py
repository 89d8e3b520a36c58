"""`Checkpointer` and `Keep`."""

"""The base class of the frameworks, their registry, and the hooks on optimizer steps."""

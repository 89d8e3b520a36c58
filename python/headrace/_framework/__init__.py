"""The protocols of the framework adapters, their registry, and the tracking of optimizer steps."""

"""`Program`, `Graph`, and the declarations of their operations."""

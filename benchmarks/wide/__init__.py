"""Each public call, through each interface, beside what a user would call instead.

A module lists its cases in `CASES`, and is a row of `WIDE` in `benchmarks/rows/__init__.py`.
"""

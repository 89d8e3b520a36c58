"""An S3 server and a faulty network on loopback, for the benchmarks and the tests.

These modules need only the standard library.
"""

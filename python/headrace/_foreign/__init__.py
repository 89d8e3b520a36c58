"""Parses the metadata of other tools' checkpoints, so that C++ can read them as it reads ours."""

"""Checkpoints, and each architecture as a list of kernel operations."""

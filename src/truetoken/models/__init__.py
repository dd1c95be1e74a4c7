"""Each architecture as a list of kernel operations."""

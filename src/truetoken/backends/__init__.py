"""What runs a batch: our own kernels, or torch."""

"""The paged cache: which blocks hold which tokens."""

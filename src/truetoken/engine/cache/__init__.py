"""The paged cache: which pages hold which tokens."""

"""Closed questions about one text, answered with probabilities."""

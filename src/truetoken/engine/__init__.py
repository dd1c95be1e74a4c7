"""Scheduling, caching and sampling: from requests to deltas."""

"""Checks an OpenAI-compatible server against a reference model that runs in this process."""

"""Times any OpenAI-compatible server, and compares a local model with the machine."""

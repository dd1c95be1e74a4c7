"""Reads the server-sent events of an OpenAI-compatible stream, for the audit and the benchmark."""

DONE = "[DONE]"  # the data of a stream's last event


def event_data(line: str) -> str | None:
    """The payload of a `data:` line. None for any other line, such as a comment."""
    return line.removeprefix("data:").strip() if line.startswith("data:") else None

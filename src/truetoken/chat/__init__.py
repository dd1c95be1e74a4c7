"""Messages, chat templates, and the reasoning and tool calls in a reply."""

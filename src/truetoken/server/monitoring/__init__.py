"""What an operator sees of a running server: its metrics, and a log line for each request."""

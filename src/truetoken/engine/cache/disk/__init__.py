"""The prefix cache on disk: one more tier behind the prefix tree."""

"""A model's files: on the Hub or on disk, and the formats that they come in."""

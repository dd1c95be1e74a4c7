"""A comparison of two models, written for people: as text and as an HTML page."""

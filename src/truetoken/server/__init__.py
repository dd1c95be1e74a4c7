"""The HTTP server around the routes: access, limits, monitoring and shutdown."""

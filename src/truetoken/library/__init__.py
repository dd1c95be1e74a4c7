"""The engine in the caller's own process. What is public is exported by `truetoken`."""

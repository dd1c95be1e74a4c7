"""The files of `truetoken score`, `classify` and `run-batch`, read a row at a time."""

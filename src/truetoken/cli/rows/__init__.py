"""The files of `truetoken score`, read and written a row at a time."""

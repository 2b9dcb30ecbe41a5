"""The outputs of `detect` and `mine`."""

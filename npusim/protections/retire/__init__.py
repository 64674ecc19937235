"""Stops using the worst rows and columns of the array."""

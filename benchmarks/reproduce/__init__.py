"""Reproductions of published results, and other long comparisons."""

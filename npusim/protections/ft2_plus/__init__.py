"""FT2 plus: every output row's extremes are computed twice."""

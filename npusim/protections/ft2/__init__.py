"""FT2: bounds from the first token, on critical layers."""

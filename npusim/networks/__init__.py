"""Networks as layers, and the readers that make them."""

"""Language models: a shape, and the network of any of its passes."""

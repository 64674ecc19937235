"""FAWS: seats sensitive rows of weights on reliable PEs."""

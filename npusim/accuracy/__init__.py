"""Real inference with corrupted bits."""

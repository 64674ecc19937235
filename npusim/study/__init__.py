"""Describing, loading and running one study."""

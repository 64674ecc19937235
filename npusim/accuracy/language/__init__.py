"""Fault campaigns on real language models."""

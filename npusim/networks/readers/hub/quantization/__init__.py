"""Quantized checkpoints: the formats of each of their layers."""

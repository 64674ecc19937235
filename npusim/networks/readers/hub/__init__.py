"""Reads a language model's shape from a Hugging Face configuration."""

"""Data only: NPU presets, network definitions and example studies."""

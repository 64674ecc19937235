"""Protections: each one's work in time, and its effect on values."""

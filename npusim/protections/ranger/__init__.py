"""Ranger: bounds profiled offline."""

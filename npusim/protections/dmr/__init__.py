"""Dual modular redundancy: two replicas, and a third only on a mismatch."""

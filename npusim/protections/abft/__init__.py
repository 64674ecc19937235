"""Algorithm-based fault tolerance: checksum rows and columns."""

"""The SimPy machine and its request sources."""

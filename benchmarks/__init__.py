"""Speed measurements, each beside its peer where there is one."""

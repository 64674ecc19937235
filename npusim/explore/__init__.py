"""Many studies: sweeps, search, planning and calibration."""

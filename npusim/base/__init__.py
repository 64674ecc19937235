"""What every folder needs: errors, units, schemas, files, tables and compiled kernels."""

"""Runs a sweep's points and a campaign's pieces, in local processes or on a Dask cluster."""

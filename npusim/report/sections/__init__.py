"""One module for each topic of a run's report, with its figures."""

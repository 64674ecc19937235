"""Triple modular redundancy: three replicas and a vote."""

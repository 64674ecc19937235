"""Tells whether saved work, a sweep's point or a campaign's piece, is still current."""

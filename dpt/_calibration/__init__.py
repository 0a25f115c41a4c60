"""Finding the geometry of a scan from its own projections."""

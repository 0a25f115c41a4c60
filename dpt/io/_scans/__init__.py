"""Measured scans: projections, flat and dark fields, and their geometry."""

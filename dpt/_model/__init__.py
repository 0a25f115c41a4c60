"""The model of a scan: a block of unknowns for each flaw, and their fits."""

"""Radiographs, and the image files that scans are made of."""

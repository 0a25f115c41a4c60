"""Volumes and label maps, a module for each format."""
